import pytest

from helpers import write_numbered
from wdsproc import UsageError
from wdsproc.engine.recipe.recipe import MaxRejects, load_recipe

HEAD = "input: raw\noutput: out\n"
CLEAN = (
    HEAD + "splits: [train, 001]\nsteps:\n  a:\n    use: s.py:f\n    from: é.txt\n    rate: 1e-3\n    version: 1.10\n"
)


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
    return load_recipe(tmp_path / "r.yaml")


def test_what_is_written_is_what_is_meant(tmp_path):
    recipe = load(tmp_path, CLEAN)
    assert [split.output for split in recipe.splits] == [f"{tmp_path}/out/train", f"{tmp_path}/out/001"]
    assert (recipe.steps["a"].version, recipe.steps["a"].model_extra) == ("1.10", {"rate": 0.001})


@pytest.mark.parametrize(
    "saved", ["\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), CLEAN.replace("\n", "  \n\n"), CLEAN.rstrip()]
)
def test_a_recipe_as_editors_save_it(tmp_path, saved):
    found, clean = load(tmp_path, saved), load(tmp_path, CLEAN)
    assert (found.splits, found.steps) == (clean.splits, clean.steps)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_another_encoding_is_named(tmp_path, encoding):
    with pytest.raises(UsageError, match=r"r\.yaml is not .*UTF-8"):
        load(tmp_path, CLEAN, encoding)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("- a", "must be a mapping"),
        ("input: raw", "output: this key is missing"),
        (HEAD + "step: {}", "step: unknown key. Did you mean 'steps'"),
        (HEAD + "input: other", "line 3: the key 'input' is repeated; it is on line 1 too"),
        (HEAD + "steps:\n  a: {use: text}\n  a: {use: frames}", "line 5: the key 'a' is repeated"),
        (HEAD + "keep: [*]", "Put quotes around"),
        (HEAD + "keep: []", "nothing to write"),
        (HEAD + "max_rejects: 0.05", "a share such as 5%, not 0.05"),
        (HEAD + "steps: {a: {use: txet}}", "no step 'txet'. Did you mean 'text'"),
        (HEAD + "steps: {a: {from: txt}}", "'use' is missing"),
        (HEAD + "steps: {a: {use: text, from: txt, modle: m}}", "steps.a.modle: unknown key. Did you mean 'model'"),
        (
            HEAD + "steps: {a: {use: text, from: txt, model: m, output: x}}",
            "steps.a.output: should be 'pooled' or 'tokens'",
        ),
        (HEAD + "steps: {a: {use: text, from: txt, model: ./gone}}", "gone is not a folder"),
        (
            HEAD + "steps: {a: {use: frames, from: jpg, model: m, batch_size: 0}}",
            "batch_size: should be greater than 0",
        ),
        (HEAD + "steps: {a: {use: text, from: 'json:[', model: m}}", "steps.a.from: .* bad JMESPath"),
        (HEAD + "steps: {a.b: {use: 's.py:f', from: txt}}", "step name 'a.b'"),
        (HEAD + "steps: {a: {use: 's.py:f', from: txt}, A: {use: 's.py:f', from: txt}}", "would both write"),
        (
            HEAD
            + "steps: {t: {use: text, from: txt, model: m, output: tokens}, t_mask: {use: text, from: txt, model: m}}",
            "t and t_mask would both write t_mask.npy",
        ),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, text)


def test_mistakes_that_take_the_files_to_see(job):
    write_numbered(job.raw, [1])
    job.code("")
    own = {"use": "steps.py:f", "from": "txt"}
    for steps, message in (
        ({"a": own | {"from": "b.npy"}, "b": own}, "must come after step b"),
        ({"a": own | {"use": "gone.py:f"}}, r"gone\.py does not exist"),
        ({"a": own | {"use": "gone.module:f"}}, "no module 'gone.module'"),
        ({"a": own | {"depends": "gone.npy"}}, r"cannot read \S*gone\.npy"),
    ):
        with pytest.raises(UsageError, match=message):
            job.write(steps).run()


def test_max_rejects_rounds_up_exactly():
    cases = {("5%", 10): 1, ("5%", 20): 1, ("5%", 21): 2, ("7%", 100): 7, ("0%", 9): 0, ("0.1%", 5000): 5, ("3", 9): 3}
    assert {case: MaxRejects(case[0]).allowed(case[1]) for case in cases} == cases
