"""Prints the count and a hash of the ids in some files, without tokcore. Usage: GLOB DTYPE, or GLOB unordered"""

import glob
import hashlib
import sys

import numpy as np
import pyarrow.parquet as pq


def columns(path):
    return (batch[0] for batch in pq.ParquetFile(path).iter_batches(columns=["input_ids"]))


def pieces(path, dtype):
    if path.endswith(".parquet"):
        yield from (column.flatten().to_numpy() for column in columns(path))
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


def in_any_order(paths):
    """The sum of the rows' hashes. The hash of a tuple of ints is the same in every process."""
    total = count = 0
    for rows in (column.to_pylist() for path in paths for column in columns(path)):
        total += sum(map(hash, map(tuple, rows)))
        count += sum(map(len, rows))
    return count, total


if __name__ == "__main__":
    found, how = sorted(glob.glob(sys.argv[1])), sys.argv[2]
    print(*(in_any_order(found) if how == "unordered" else in_order(found, how)))
