"""A bare script for a rank file. FIRST is the id of rank 0. Usage: LIBRARY RANKS SCHEME PATTERN FIRST EOS FOLDER OUT"""

import sys
from pathlib import Path

import numpy as np

BATCH_BYTES = 8 << 20


def batches(paths):
    import msgspec

    decoder = msgspec.json.Decoder(msgspec.defstruct("Record", [("text", str)]))
    for path in paths:
        with path.open("rb") as source:
            while lines := source.readlines(BATCH_BYTES):
                yield [decoder.decode(line).text for line in lines]


def with_gigatoken(ranks, scheme, _, paths):
    import gigatoken

    tokenizer = gigatoken.Tokenizer.from_tiktoken(ranks, scheme)
    for start in range(0, len(paths), 8):
        rows = tokenizer.encode_files(gigatoken.JsonlFileSource(paths[start : start + 8])).layout
        yield rows.content.data, rows.offsets.data[1:]


def with_fastokens(ranks, _, pattern, paths):
    import fastokens

    tokenizer = fastokens.Tokenizer.from_tiktoken(ranks, pattern, {})
    for texts in batches(paths):
        ids, offsets = tokenizer.encode_batch_flat(texts, False, True)
        yield np.frombuffer(ids, "<i4"), np.frombuffer(offsets, "<i8")[1:]


def with_tiktoken(ranks, _, pattern, paths):
    from base64 import b64decode

    import tiktoken

    tokens = {b64decode(token): int(rank) for token, rank in map(str.split, Path(ranks).read_text().splitlines())}
    tokenizer = tiktoken.Encoding("own", pat_str=pattern, mergeable_ranks=tokens, special_tokens={})
    for texts in batches(paths):
        rows = [np.array(row, np.int32) for row in tokenizer.encode_ordinary_batch(texts, num_threads=2)]
        yield np.concatenate(rows), np.cumsum([*map(len, rows)])


if __name__ == "__main__":
    library, ranks, scheme, pattern, first, eos, folder, out = sys.argv[1:]
    encode = {"gigatoken": with_gigatoken, "fastokens": with_fastokens, "tiktoken": with_tiktoken}[library]
    Path(out).mkdir()
    with Path(out, "tokens.bin").open("wb") as file:
        for ids, ends in encode(ranks, scheme, pattern, sorted(Path(folder).iterdir())):
            np.insert(ids + int(first) if int(first) else ids, ends, int(eos)).tofile(file)
