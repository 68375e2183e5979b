"""What one would write by hand: a Python loop over the lines. Usage: elmo FOLDER OUT, or VOCABULARY FOLDER OUT"""

import hashlib
import re
import sys
from array import array
from pathlib import Path


def elmo(line):
    words = line.split()
    if len(words) > 8:
        return []
    ids = []
    for word in words:
        inner = {"<S>": [257], "</S>": [258]}.get(word) or [byte + 1 for byte in word.encode()[:48]]
        ids += [259, *inner, 260] + [261] * (48 - len(inner))
    return ids + [261] * (400 - len(ids))


def token_encoder(path, buckets=1):
    """For a vocabulary of plain words, which has no reserved tokens."""
    tokens = Path(path).read_bytes().decode().split("\n")[2:-1]
    numbers, split = {token: number for number, token in enumerate(tokens, 1)}, re.compile(r"\W+").split

    def unknown(word):
        return len(tokens) + 1 + (int(hashlib.md5(word.encode()).hexdigest(), 16) % buckets if buckets > 1 else 0)

    return lambda line: [numbers.get(word) or unknown(word) for word in split(line) if word]


if __name__ == "__main__":
    kind, folder, out = sys.argv[1:]
    encode = elmo if kind == "elmo" else token_encoder(kind)
    Path(out).mkdir()
    with open(f"{out}/tokens.bin", "wb") as file:
        for path in sorted(Path(folder).iterdir()):
            with path.open(encoding="utf-8") as lines:
                for line in lines:
                    if line.strip():
                        file.write(array("i", encode(line)))
