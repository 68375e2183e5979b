import io
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import sentences, write, write_lines
from tests.tokcore.sources.test_compression import DATA, PACKERS
from tokcore import storage
from tokcore.core.errors import InputError, StorageError
from tokcore.core.units import Unit
from tokcore.sources.files import find_files
from tokcore.sources.options import ReadOptions
from tokcore.sources.reader import Reading, read_unit


def blocks_of(path):
    return read_unit(Unit(tuple(find_files([str(path)]).files)), Reading(ReadOptions()), 4000)


def as_parquet(data):
    pq.write_table(pa.table({"text": data.splitlines()}), out := io.BytesIO(), compression="none")
    return out.getvalue()


each_form = pytest.mark.parametrize(
    "pack", [bytes, PACKERS["gz"], PACKERS["zst"], as_parquet], ids=["text", "gz", "zst", "parquet"]
)


@pytest.mark.parametrize(
    "change",
    [lambda path: os.truncate(path, 100), lambda path: write(path, DATA * 2), os.remove],
    ids=["cut", "grown", "gone"],
)
def test_a_file_that_changes_while_it_is_read(tmp_path, change):
    blocks = blocks_of(path := write_lines(tmp_path / "a.txt", sentences(5000)))
    next(blocks)
    change(path)
    with pytest.raises(InputError, match=r"a\.txt changed while it was read"):
        list(blocks)


def test_a_file_that_cannot_be_opened(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(storage.files, "open", refuse, raising=False)  # File modes do not stop root.
    with pytest.raises(StorageError, match=r"a\.txt: Permission denied"):
        list(blocks_of(write(tmp_path / "a.txt", "a")))


@each_form
def test_short_reads_change_no_block(tmp_path, monkeypatch, pack):
    class Trickle(io.FileIO):
        def read(self, size):
            return super().read(min(size, 777))

    path = write(tmp_path / "a", pack(DATA))
    expected = [block.records for block in blocks_of(path)]
    monkeypatch.setattr(storage, "open_read", Trickle)
    assert [block.records for block in blocks_of(path)] == expected
    assert len(expected) > 10


@each_form
@pytest.mark.parametrize("good_reads", [0, 1])
def test_an_error_of_a_remote_client_names_the_file(monkeypatch, pack, good_reads):
    class Failing(io.BytesIO):
        reads = 0

        def read(self, size):
            self.reads += 1
            if self.reads > good_reads:
                raise RuntimeError("503 Slow Down")
            return super().read(size)

    url = "memory://bucket/a"
    storage.filesystem(url).pipe(url, content := pack(DATA))
    monkeypatch.setattr(storage, "open_read", lambda _: Failing(content))
    with pytest.raises(StorageError, match=f"{url}: 503 Slow Down"):
        list(blocks_of(url))
