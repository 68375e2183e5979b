"""Prints the count and a hash of the ids in some files, without tokcore.

Usage: GLOB DTYPE, GLOB unordered, or GLOB COLUMN,COLUMN for rows of several lists in any order
"""

import glob
import hashlib
import sys

import numpy as np
import pyarrow.parquet as pq


def batches(path, names=("input_ids",)):
    return (batch.select(names) for batch in pq.ParquetFile(path).iter_batches(1024, columns=names))


def pieces(path, dtype):
    if path.endswith(".parquet"):
        yield from (batch[0].flatten().to_numpy() for batch in batches(path))
    else:
        with open(path, "rb") as file:
            while data := file.read(1 << 24):
                yield np.frombuffer(data, dtype)


def in_order(paths, dtype):
    digest, count = hashlib.sha256(), 0
    for ids in (ids for path in paths for ids in pieces(path, dtype)):
        digest.update(ids.astype("<i4"))
        count += len(ids)
    return count, digest.hexdigest()


def in_any_order(paths, names):
    """The sum of the rows' hashes. The hash of a tuple of ints is the same in every process."""
    total = count = 0
    for batch in (batch for path in paths for batch in batches(path, names)):
        columns = [list(map(tuple, column.to_pylist())) for column in batch.columns]
        total += sum(map(hash, zip(*columns, strict=True)))
        count += sum(len(ids) for column in columns for ids in column)
    return count, total


if __name__ == "__main__":
    found, how = sorted(glob.glob(sys.argv[1])), sys.argv[2]
    names = ["input_ids"] if how == "unordered" else how.split(",") if "," in how else None
    print(*(in_any_order(found, names) if names else in_order(found, how)))
