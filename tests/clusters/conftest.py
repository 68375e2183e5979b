import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import GPT2, model, sentences, spawn, write_jsonl

UNITS = 8


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    if Path("/proc/net/route").read_text().splitlines()[1:]:
        pytest.exit("These tests need a network of their own. Run them with `make test-clusters`.", 2)


class Corpus(NamedTuple):
    folder: Path
    options: list
    local: Path  # The dataset that a local run makes of it.


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Files that are just large enough to be a unit each."""
    root = tmp_path_factory.mktemp("corpus")
    for seed in range(UNITS):
        write_jsonl(root / f"text/{seed}.jsonl", sentences(4500, seed))
    options = ["--eos", "--min-words", 5, "--split", "val=0.1"]
    done = spawn("run", "--input", root / "text", "--output", root / "local", "--tokenizer", GPT2, "--json", *options)
    assert json.loads(done.stdout)["units"]["processed"] == UNITS
    return Corpus(root / "text", options, root / "local")


@pytest.fixture
def tokenizer(tmp_path):
    """A copy that only the launcher knows of, and that a test may delete."""
    return shutil.copytree(model(GPT2), tmp_path / "tokenizer")
