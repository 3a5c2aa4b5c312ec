"""CSV, TSV and JSON Lines, as programs, spreadsheets and people save them."""

import gzip

import pytest

from commands import command, members_in, refusal, write_files

CLEAN = 'id,caption,score\n007,"a café, ""open""",0.5\n12,"two\nlines",\n'
ROWS = [{"id": "007", "caption": 'a café, "open"', "score": 0.5}, {"id": "12", "caption": "two\nlines", "score": None}]


def pack(tmp_path, name, content):
    """The rows that were packed, and the warnings."""
    result = command("pack", "table", write_files(tmp_path, {name: content}) / name, tmp_path / "out")
    return list(members_in(tmp_path / "out").values()), result.stderr


SAVED = {
    "clean.csv": CLEAN,
    "packed.CSV.gz": gzip.compress(CLEAN.encode()),
    "excel.csv": '\ufeffid;caption;score\r\n007;"a café, ""open""";0,5\r\n;;\r\n\r\n12;"two\nlines";\r\n;;\r\n',
    "stated.csv": 'sep=|\nid|caption|score\n007|"a café, ""open"""|0.5\n12|"two\nlines"|',
    "old-mac.csv": 'id,caption,score\r007,"a café, ""open""",0.5\r12,"two\nlines",\r',
    "tabs.csv": 'id\tcaption\tscore\n007\t"a café, ""open"""\t0.5\n12\t"two\nlines"\t\n',
    "padded.csv": '\nid, caption, score \n007, "a café, ""open""", 0.5 \n12, "two\nlines", \n',
    "margins.csv": ',,,,\n,id,caption,score,\n,007,"a café, ""open""",0.5,\n,12,"two\nlines",,\n',
    "joined.csv": '\ufeffid,caption,score\n007,"a café, ""open""",0.5\n\ufeffid,caption,score\n12,"two\nlines",\n',
    "windows.jsonl": '\ufeff{"id": "007", "caption": "a café, \\"open\\"", "score": 0.5}\r\n\r\n'
    '{"id": "12", "caption": "two\\nlines", "score": NaN}',
}


@pytest.mark.parametrize("name", SAVED)
def test_the_way_of_saving_makes_no_difference(tmp_path, name):
    assert pack(tmp_path, name, SAVED[name]) == (ROWS, "")


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "-20", ""], [1, -20, None]),
        (["1", "2.5", "1e-05", "inf"], [1.0, 2.5, 0.00001, None]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["9007199254740993", "NaN"], [9007199254740993, None]),
        (["9007199254740993", "1.5"], [9007199254740993, 1.5]),
        (["TRUE", "false"], [True, False]),
        (["007", "010", "8"], None),
        (["nan", "None", "NULL", "=1+1", "2024-03-01"], None),
    ],
)
def test_all_cells_decide_a_columns_type(tmp_path, cells, values):
    rows, warnings = pack(tmp_path, "t.csv", "n;x\n" + "".join(f"1;{cell}\n" for cell in cells))
    assert repr([row["x"] for row in rows]) == repr(values or cells) and not warnings


@pytest.mark.parametrize(
    ("cells", "named"),
    [
        (["1", "2", "n/a"], "'n/a' in {}, line 4"),
        (["1.234", "12"], "'1.234' in {}, line 2"),
        (["0,5", "0.5"], "'0,5' in {}, line 2"),
        (["1", "1.234,50"], "'1.234,50' in {}, line 3"),
        (["+4912", "+4913"], "'+4912' in {}, line 2"),
        (["12%", "5%"], "'12%' in {}, line 2"),
        (["1", "18446744073709551615"], "'18446744073709551615' in {}, line 3"),
    ],
)
def test_doubtful_numbers_stay_text_with_a_warning(tmp_path, cells, named):
    rows, warnings = pack(tmp_path, "t.csv", "n;x\n" + "".join(f"1;{cell}\n" for cell in cells))
    assert [row["x"] for row in rows] == cells and named.format(tmp_path / "t.csv") in warnings


def test_points_and_commas_between_tabs(tmp_path):
    assert pack(tmp_path / "points", "t.tsv", "a\tb\n1.200\t0.5\n") == ([{"a": 1.2, "b": 0.5}], "")
    rows, warnings = pack(tmp_path / "commas", "t.tsv", "a\tb\n1.200\t3,7\n")
    assert rows == [{"a": "1.200", "b": "3,7"}] and "'1.200'" in warnings and "'3,7'" in warnings


def test_a_single_column_may_hold_a_semicolon(tmp_path):
    captions = ["a; b", "c", "d; e", "f"]
    assert pack(tmp_path, "t.csv", "\n".join(["text", *captions])) == ([{"text": it} for it in captions], "")


@pytest.mark.parametrize("row", ["a.JPG,a cat", "a cat,https://example.invalid/1", "17,a cat"])
def test_a_header_that_may_be_a_sample_gives_a_warning(tmp_path, row):
    assert "is taken for its header" in pack(tmp_path, "t.csv", f"{row}\nb,c\n")[1]


def test_an_id_far_down_in_another_file_keeps_the_whole_column_as_text(tmp_path):
    write_files(tmp_path / "in", {"1.csv": "id\n" + "5\n" * 300, "2.csv": "id\n007\n"})
    command("pack", "table", tmp_path / "in", tmp_path / "out")
    assert [row["id"] for row in members_in(tmp_path / "out").values()] == ["5"] * 300 + ["007"]


@pytest.mark.parametrize("captions", [['"Hi" he said', "b"], ['"open', "b", 'a 12"'], ['"open', "b"]])
def test_quotes_in_a_plain_tsv_file_swallow_no_row(tmp_path, captions):
    rows, _ = pack(tmp_path, "t.tsv", "n\tcaption\n" + "".join(f"1\t{caption}\n" for caption in captions))
    assert [row["caption"] for row in rows] == captions


def test_a_quoted_cell_of_a_tsv_file_may_hold_tabs_and_lines(tmp_path):
    rows, _ = pack(tmp_path, "t.tsv", 'id\ttext\n1\t"Name\tAge\nBob\t5"\n2\t"say ""x"""\n')
    assert rows == [{"id": 1, "text": "Name\tAge\nBob\t5"}, {"id": 2, "text": 'say "x"'}]


def test_a_tsv_file_that_fits_with_and_without_quotes_gives_a_warning(tmp_path):
    rows, warnings = pack(tmp_path, "t.tsv", 'title\ttext\ncake\t"Take:\nflour\t200 g"\n')
    assert len(rows) == 2 and "line 2 may enclose one cell or several rows" in warnings


def test_stray_quotes_swallow_no_row_of_a_tsv_file_with_trailing_tabs(tmp_path):
    rows, _ = pack(tmp_path, "t.tsv", 'text\tn\n"open\t1\t\nb\t2\npizza 12"\t3\n')
    assert [row["text"] for row in rows] == ['"open', "b", 'pizza 12"']


def test_two_stray_quotes_that_swallow_rows_give_a_warning(tmp_path):
    rows, warnings = pack(tmp_path, "t.csv", 'id,text\n1,"open\n2,middle\n3,pizza 12"\n4,last\n')
    assert len(rows) == 2 and "line 2 goes on over lines that look like rows" in warnings


def test_the_row_names_of_pandas_get_a_heading(tmp_path):
    assert pack(tmp_path, "t.csv", ",x\n0,a\n")[0] == [{"index": 0, "x": "a"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", CLEAN.encode("cp1252"), "not UTF-8"),
        ("t.tsv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("t.csv", "My photos\n" + CLEAN, "no title above it"),
        ("t.csv", "My photos\nMarch\n\nid;text\n1;a\n2;b\n", "no title above it"),
        ("t.csv", "My photos;\n;\nid;text\n1;a\n", "no title above it"),
        ("t.csv", "id,text\n1,a\n2,b, and c\n", "line 3 has 3 cells"),
        ("t.csv", "id,text\n1,a\n2\n", "line 3 has 1 cell"),
        ("t.csv", 'id,text\n1,"a\n2,b\n', "line 2 has a quote"),
        ("t.csv", 'id,text\n1,"a\n2,"b"\n', "line 2 has a quote"),
        ("t.csv", "id,text\n1,a\ntext,id\nb,2\n", "line 3 is the header in another order"),
        ("t.csv", "id,id\n1,2\n", "'id' twice"),
        ("t.csv.gz", gzip.compress(CLEAN.encode())[:-9], "cut or damaged"),
        ("t.jsonl", '{"a": 1}\n{"a": ', "line 2 is not valid JSON"),
        ("t.jsonl", '[{"a": 1}]', "line 1 is not a JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_refusals_name_the_cause_and_write_nothing(tmp_path, name, content, message):
    assert message in refusal("pack", "table", write_files(tmp_path, {name: content}) / name, tmp_path / "out")
    assert not (tmp_path / "out").exists()
