"""The format `parquet`: the public columns in the shard, and the others in its sidecar."""

import glob
from functools import cached_property

import pyarrow as pa

from tokcore.core.columns import IDS, column
from tokcore.core.ragged import Ragged
from tokcore.shards.for_trainers import derived_from, for_trainers
from tokcore.shards.format import Advice, ShardFormat, Written
from tokcore.shards.reader import ShardReader
from tokcore.shards.writer import MAIN, SIDECAR, ShardWriter


class ParquetWriter(ShardWriter):
    suffix = ".parquet"

    def add(self, ids: Ragged, others: pa.RecordBatch) -> None:
        names = others.schema.names
        self.write_table(MAIN, for_trainers(others.add_column(0, IDS, ids.to_arrow())))
        self.write_table(SIDECAR, others.select([name for name in names if not column(name).public]))


class ParquetReader(ShardReader):
    def table_paths(self) -> list[str]:
        return [self.shard.path, *super().table_paths()]

    @cached_property
    def columns(self) -> list[str]:
        """What the shard holds only for other readers is worked out again, as for any format."""
        return [name for name in self.in_tables if name not in derived_from(self.in_tables)]


def _advice(written: Written) -> Advice:
    root, files = glob.escape(written.shown_root), {}
    for split in written.splits:
        name = split.replace("-", "_")  # datasets takes no dash in a split's name, and keeps `all` for itself.
        while name.lower() == "all" or name in files or (name != split and name in written.splits):
            name += "_"
        files[name] = f"{root}/{split}/*.parquet"
    loading = f"import datasets; rows = datasets.load_dataset('parquet', data_files={files!r})"
    advice = [("datasets", loading), *written.for_pytorch()]
    if written.is_causal and (written.has_labels or written.is_packed) and "train" in files:
        rows = f"datasets.load_dataset('parquet', data_files={files['train']!r}, split='train')"
        trainer = f"SFTTrainer(model, trl.SFTConfig('runs', max_length=None, bf16=False), {written.collator}, {rows})"
        advice.append(("TRL", f"import datasets, tokcore, trl; trl.{trainer}.train()"))
    return advice


FORMAT = ShardFormat(ParquetWriter, ParquetReader, _advice)
