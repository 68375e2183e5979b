"""What several formats share: a stream of ids, with a sidecar that says where each record begins."""

from collections.abc import Callable, Collection
from functools import cached_property

import numpy as np
import pyarrow as pa

from tokcore import storage
from tokcore.core.columns import IDS, LENGTH, OFFSET
from tokcore.core.ragged import Ragged, offsets_of
from tokcore.core.schema import Shown
from tokcore.shards.format import Advice, Written
from tokcore.shards.reader import ShardReader
from tokcore.shards.trainer_columns import DecodedTable
from tokcore.shards.writer import ShardWriter


class StreamWriter(ShardWriter):
    only_dtype: str | None = "uint16"
    header_bytes = 0

    def add(self, records: pa.RecordBatch) -> None:
        ids, others = self.ids_and_others(records)
        starts = self.header_bytes + self.id_bytes + ids.offsets[:-1] * ids.values.itemsize
        self.write_sidecar(others.append_column(OFFSET, pa.array(starts)))
        self.write_ids(ids.values.data)

    def write_ids(self, data: memoryview) -> None:
        self.draft(self.suffixes[0]).write(data)


class StreamReader(ShardReader):
    has_id_file = True

    def fetch(self, start: int, stop: int, names: Collection[str]) -> dict[str, pa.Array]:
        if IDS not in names:
            return super().fetch(start, stop, names)
        found = super().fetch(start, stop, [*names, LENGTH, OFFSET])
        offsets = offsets_of(found[LENGTH].to_numpy())
        begin = found[OFFSET][0].as_py()
        ids = self.id_file.read(begin, begin + int(offsets[-1]) * self.id_file.token_bytes)
        return found | {IDS: Ragged(ids, offsets).to_arrow()}

    @cached_property
    def _places(self) -> DecodedTable:
        wanted = {name: Shown("value", name) for name in (LENGTH, OFFSET)}
        return DecodedTable(self.tables[0], wanted, self.decoded_groups)

    def _bytes_of(self, row: int) -> tuple[int, int]:
        getters, place = self._places.at(row)
        begin = getters[OFFSET](place, None)
        return begin, begin + getters[LENGTH](place, None) * self.id_file.token_bytes

    def ids_of(self, row: int) -> np.ndarray:
        return self.id_file.read(*self._bytes_of(row))

    def fetch_ids(self, start: int, stop: int) -> Callable[[int], np.ndarray]:
        return self.id_file.fetch(self._bytes_of(start)[0], self._bytes_of(stop - 1)[1], self._bytes_of)


def obstacles(written: Written, needs_validation: bool = True) -> Advice:
    """What keeps nanoGPT or llm.c from training on the dataset as it is."""
    if storage.is_remote(written.root):
        return [("note", "the trainer reads only local files, so copy the folder first")]
    if "train" in written.splits and (written.validation or not needs_validation):
        return []
    return [("note", "the trainer needs records in train and in a held-out split: tokenize with --split val=0.01")]


def fitting_length(written: Written, usual: int) -> int | None:
    """If a shard is too small for batches of the `usual` tokens, the longest power of two that all can fill."""
    smallest = min(tokens for name, tokens in written.smallest_shards.items() if name in ("train", written.validation))
    return None if smallest > usual else 1 << max((smallest - 1).bit_length() - 1, 0)
