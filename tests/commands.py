"""Commands in this process, which saves starting Python for each, and their shards as `tarfile` reads them."""

import json

import pytest
from typer.testing import CliRunner

from helpers import read_tar
from wdsproc.cli.main import app
from wdsproc.errors import UsageError


def command(*arguments):
    """The result has `stdout` and `stderr`."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def refusal(*arguments):
    with pytest.raises(UsageError) as raised:
        command(*arguments)
    return str(raised.value)


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def members_in(folder):
    """By name, in stored order. JSON is parsed."""
    shards = (read_tar(path) for path in sorted(folder.glob("*.tar")))
    return {
        name: json.loads(data) if name.endswith(".json") else data for shard in shards for name, data in shard.items()
    }


def info_in(folder):
    return json.loads((folder / "dataset_info.json").read_text())
