"""Writes datasets straight from records, with no pipeline, for the tests of the reader."""

import json
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from tests.support import ROOT, manifest_of, write
from tokcore.core.schema import Schema
from tokcore.shards import shard_format
from tokcore.shards.folder import Folder, staged

_BITS, _NUMBERS = pa.list_(pa.int8()), pa.list_(pa.int32())
_TYPES = {"input_ids": _NUMBERS, "seq_lengths": _NUMBERS, "_target": _NUMBERS, "_length": pa.int32()}
_TYPES |= dict.fromkeys(["attention_mask", "token_type_ids", "_trained"], _BITS)
SIZE = 12


def write_dataset(folder, records, shards=1, format="bin", dtype="int32", packed=False, at_once=4):
    """`records` are dicts of stored columns, or a table of them."""
    if isinstance(records, list):
        records = [{"_length": len(each["input_ids"]), "_line": 1} | each for each in records]
        records = pa.table({name: pa.array([each[name] for each in records], _TYPES.get(name)) for name in records[0]})
    entries = []
    for number, (start, stop) in enumerate(pairwise(len(records) * i // shards for i in range(shards + 1))):
        if format == "nanogpt":
            start, stop = 0, len(records)
        writer = shard_format(format).writer(Folder(str(folder)), Schema.of_records(records.to_batches()[0]), dtype)
        for batch in records[start:stop].to_batches(at_once):
            writer.write(batch)
        entries.append(writer.finish("train", f"part-{number}"))
        for file in entries[-1].files:
            Path(folder, file.path).parent.mkdir(exist_ok=True)
            Path(folder, staged(file.path)).replace(Path(folder, file.path))
        if stop == len(records):
            break
    manifest = manifest_of(ROOT / "tests/released/format-1" / ("packed" if packed else "bin"))
    manifest |= {"format": format, "dtype": dtype, "shards": msgspec.to_builtins(entries)}
    write(Path(folder, "manifest.json"), json.dumps(manifest))
    return Path(folder)


def plain(records):
    return [{k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in record.items()} for record in records]


def _ids(rng, count):
    return [rng.choice([0, 65535, rng.randrange(65536)]) for _ in range(count)]


def _bits(rng, count):
    return [rng.randrange(2) for _ in range(count)]


def _labels(record):
    return [each if trained else -100 for each, trained in zip(record["input_ids"], record["_trained"], strict=True)]


def _public(record):
    return {name: value for name, value in record.items() if not name.startswith("_")}


# Each of these gives a record as it is stored, and as the manual says that a trainer gets it.


def _unpadded(rng):
    record = {"input_ids": _ids(rng, rng.randrange(SIZE))}
    return record, record


def _chat(rng):
    length = rng.randrange(SIZE)
    record = {"input_ids": _ids(rng, length), "_trained": _bits(rng, length)}
    return record, _public(record) | {"labels": _labels(record)}


def _target(rng):
    record = _unpadded(rng)[0] | {"_target": _ids(rng, rng.randrange(4))}
    return record, _public(record) | {"labels": record["_target"]}


def _padded(rng):
    length = rng.randrange(SIZE + 1)
    mask = [1] * length + [0] * (SIZE - length)
    record = {"input_ids": _ids(rng, SIZE), "attention_mask": mask, "_length": length}
    return record, _public(record)


def _pairs_with_fields(rng):
    record = _padded(rng)[0] | {"token_type_ids": _bits(rng, SIZE), "label": rng.randrange(-1, 300)}
    record |= {"meta.url": rng.choice(["é", "", None]), "big": rng.choice([1, -(2**62)]), "gap": rng.choice([2, None])}
    return record, _public(record)


def _packed(rng):
    record = _padded(rng)[0]
    edges = sorted({0, record["_length"], *(rng.randint(0, record["_length"]) for _ in range(3))})
    record["seq_lengths"] = [b - a for a, b in pairwise(edges)]
    return record, _public(record)


def _packed_with_labels(rng):
    record = _packed(rng)[0] | {"_trained": _bits(rng, SIZE)}
    positions = [place for length in (*record["seq_lengths"], SIZE - record["_length"]) for place in range(length)]
    shown = {name: record[name] for name in ("input_ids", "seq_lengths")}
    return record, shown | {"labels": _labels(record), "position_ids": positions}


def _kind(make, **how):
    return lambda rng, count: (*map(list, zip(*(make(rng) for _ in range(count)), strict=True)), how)


KINDS = {
    "plain": _kind(_unpadded),
    "chat": _kind(_chat, dtype="uint16"),
    "target": _kind(_target),
    "padded": _kind(_padded),
    "pairs with fields": _kind(_pairs_with_fields),
    "packed": _kind(_packed, packed=True),
    "packed with labels": _kind(_packed_with_labels, packed=True),
    "nanogpt": _kind(_unpadded, format="nanogpt", dtype="uint16"),
    "llmc": _kind(_unpadded, format="llmc", dtype="uint16"),
    "parquet pairs": _kind(_pairs_with_fields, format="parquet"),
    "parquet with labels": _kind(_packed_with_labels, format="parquet", dtype="uint16", packed=True),
}
