"""Trains with rustbpe. Usage: rustbpe_train.py FOLDER MERGES PATTERN"""

import sys
from pathlib import Path

import orjson
import rustbpe

folder, merges, pattern = sys.argv[1:]


def texts():
    for path in sorted(Path(folder).glob("*.jsonl")):
        with path.open("rb") as lines:
            yield from (orjson.loads(line)["text"] for line in lines)


tokenizer = rustbpe.Tokenizer()
tokenizer.train_from_iterator(texts(), 256 + int(merges), pattern=pattern)
assert len(tokenizer.get_mergeable_ranks()) == 256 + int(merges)
