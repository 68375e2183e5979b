"""The format `megatron-bridge`: packed rows for fine-tuning, in the Parquet columns that Megatron-Bridge reads."""

import glob
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tokcore.core.columns import IDS, SEQ_LENGTHS, TRAINED
from tokcore.core.ragged import Ragged, offsets_of
from tokcore.shards.format import Advice, ShardFormat, Written
from tokcore.shards.parquet import ParquetReader
from tokcore.shards.writer import ShardWriter

_LOSS_MASK, _STARTS = "loss_mask", "seq_start_id"


def _trainers_columns(records: pa.RecordBatch) -> dict[str, pa.Array]:
    """The trainer's mask is shifted: it says at each token whether the next one of the same document is learnt."""
    trained, documents = Ragged.from_arrow(records[TRAINED]), Ragged.from_arrow(records[SEQ_LENGTHS])
    edges = offsets_of(documents.values)  # Rows have no padding, so these count through all of them.
    shifted = np.roll(trained.values, -1)
    shifted[edges[1:] - 1] = 0
    starts = edges[:-1] - np.repeat(trained.offsets[:-1], documents.lengths)
    return {
        _LOSS_MASK: Ragged(shifted.astype(np.int8, copy=False), trained.offsets).to_arrow(),
        _STARTS: Ragged(starts.astype(np.int32), documents.offsets).to_arrow(),
    }


class BridgeWriter(ShardWriter):
    suffixes = (".parquet",)
    only_dtype = "int32"

    def add(self, records: pa.RecordBatch) -> None:
        self.write_table(".parquet", pa.record_batch({IDS: records[IDS], **_trainers_columns(records)}))
        self.write_sidecar(records.drop_columns(IDS))


class BridgeReader(ParquetReader):
    """Gives the same records as any other packed format, with labels that are not shifted."""

    hidden = (_LOSS_MASK, _STARTS)

    def faults(self) -> Iterator[str]:
        if faults := list(super().faults()):
            yield from faults
            return
        table = self.tables[0]
        for start, stop in zip(table.starts, table.starts[1:], strict=False):
            wanted = _trainers_columns(self.read(start, stop, [TRAINED, SEQ_LENGTHS]))
            if table.rows(start, stop, list(wanted)) != wanted:
                yield f"its {_LOSS_MASK} and {_STARTS} do not agree with its sidecar"
                return


def _advice(written: Written) -> Advice:
    splits = {"train": "train", "val": written.validation}
    paths = {name: f"{glob.escape(written.root)}/{split}/*.parquet" for name, split in splits.items() if split}
    specs = ", ".join(f"packed_{name}_data_path={path!r}" for name, path in paths.items())
    config = (
        f"GPTSFTDatasetConfig(seq_length={written.packed_to}, dataset_root={written.root!r}, "
        f"do_validation={'val' in paths}, do_test=False, enable_offline_packing=True, "
        f"offline_packing_specs=PackedSequenceSpecs(packed_sequence_size={written.packed_to}, {specs}))"
    )
    return [("Bridge", f"config.dataset = {config}")]


FORMAT = ShardFormat(BridgeWriter, BridgeReader, _advice, is_packed_sft=True, loads_as="tables")
