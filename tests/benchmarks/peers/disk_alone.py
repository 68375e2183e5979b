"""Writes and syncs so many bytes, in files of 256 MiB. Usage: BYTES OUT"""

import os
import sys

if __name__ == "__main__":
    size, out, chunk = int(sys.argv[1]), sys.argv[2], os.urandom(8 << 20)
    os.mkdir(out)
    for start in range(0, size, 256 << 20):
        with open(f"{out}/{start}", "wb") as file:
            for _ in range(start, min(start + (256 << 20), size), len(chunk)):
                file.write(chunk)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # As tokcore does: it starts the disk.
            os.fsync(file.fileno())
