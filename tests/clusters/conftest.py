import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.exporting import pages
from tests.support import GPT2, model, sentences, spawn, write, write_jsonl

UNITS = 8
T5 = "google-t5/t5-small"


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
        write_jsonl(root / f"text/{seed}.jsonl", sentences(4900, seed))
    options = ["--eos", "--min-words", 5, "--split", "val=0.1"]
    done = spawn("run", "--input", root / "text", "--output", root / "local", "--tokenizer", GPT2, "--json", *options)
    assert json.loads(done.stdout)["units"]["processed"] == UNITS
    return Corpus(root / "text", options, root / "local")


@pytest.fixture
def tokenizer(tmp_path):
    """A copy that only the launcher knows of, and that a test may delete."""
    return shutil.copytree(model(GPT2), tmp_path / "tokenizer")


TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """Conversations for a user's step and a template, with enough text that T5's kernel is loaded."""
    root, texts = tmp_path_factory.mktemp("chats"), pages(2000, 800)
    turns = ([{"role": "user", "content": text[:50]}, {"role": "assistant", "content": text}] for text in texts)
    write_jsonl(root / "text/chats.jsonl", [{"messages": each} for each in turns])
    step = write(root / "clean.py", "def scrub(text):\n    return text[0] != 'q' and text.replace('x', 'X')\n")
    options = ["--chat-field", "messages", "--chat-template", write(root / "turns.jinja", TEMPLATE), "--no-eos"]
    options += ["--step", f"{step}:scrub", "--tokenizer", model(T5)]
    done = spawn("run", "--input", root / "text", "--output", root / "local", "--json", "--min-words", 5, *options)
    assert json.loads(done.stdout)["counts"]["dropped"]["scrub"] > 0
    return Corpus(root / "text", options, root / "local")
