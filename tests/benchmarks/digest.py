"""Prints the count and the hash of the ids in some files, as int32, without tokcore. Usage: GLOB DTYPE"""

import glob
import hashlib
import sys

import numpy as np
import pyarrow.parquet as pq


def pieces(path, dtype):
    if path.endswith(".parquet"):
        for batch in pq.ParquetFile(path).iter_batches(columns=["input_ids"]):
            yield batch[0].flatten().to_numpy()
    else:
        with open(path, "rb") as file:
            while data := file.read(1 << 24):
                yield np.frombuffer(data, dtype)


if __name__ == "__main__":
    digest, count = hashlib.sha256(), 0
    for path in sorted(glob.glob(sys.argv[1])):
        for ids in pieces(path, sys.argv[2]):
            digest.update(ids.astype("<i4"))
            count += len(ids)
    print(count, digest.hexdigest())
