"""The format `parquet`: the columns that trainers see in the shard, and the others in its sidecar."""

import glob
from collections.abc import Collection

import pyarrow as pa

from tokcore.core.columns import IDS, PART
from tokcore.core.ragged import Ragged, join_rows
from tokcore.core.schema import Shown
from tokcore.shards.format import Advice, ShardFormat, Written, hub_split_names
from tokcore.shards.reader import ShardReader
from tokcore.shards.trainer_columns import for_trainers
from tokcore.shards.writer import ShardWriter


class ParquetWriter(ShardWriter):
    suffixes = (".parquet",)

    def add(self, records: pa.RecordBatch) -> None:
        shown = for_trainers(records, self.schema)
        self.write_table(".parquet", shown)
        # Packed rows with labels show no attention mask, and their lengths say as much.
        left_out = {IDS, *shown.schema.names, *(each.attention_mask for each in self.schema.sequences)}
        self.write_sidecar(records.select([name for name in records.schema.names if name not in left_out]))


class ParquetReader(ShardReader):
    def table_paths(self) -> list[str]:
        return [self.shard.path, *super().table_paths()]

    @property
    def types(self) -> dict[str, pa.DataType]:
        """A sequence that has parts is stored only as those."""
        in_tables = super().types
        return {IDS: pa.null(), **in_tables} if PART in in_tables else in_tables

    def fetch(self, start: int, stop: int, names: Collection[str]) -> dict[str, pa.Array]:
        parts = self.schema.ids_of_parts if IDS in names else []
        found = super().fetch(start, stop, [*names, *parts])
        return found | {IDS: join_rows(Ragged.from_arrow(found[each]) for each in parts).to_arrow()} if parts else found

    def shown(self) -> dict[str, Shown]:
        return super().shown() | {name: Shown("ids", name) for name in self.schema.ids_of_parts}


def _advice(written: Written) -> Advice:
    root = glob.escape(written.shown_root)
    files = {name: f"{root}/{split}/*.parquet" for split, name in hub_split_names(written.splits).items()}
    loading = f"import datasets; rows = datasets.load_dataset('parquet', data_files={files!r})"
    advice = [("datasets", loading), *written.for_pytorch()]
    if written.is_causal and (written.has_labels or written.is_packed) and "train" in files:
        rows = f"datasets.load_dataset('parquet', data_files={files['train']!r}, split='train')"
        trainer = f"SFTTrainer(model, trl.SFTConfig('runs', max_length=None, bf16=False), {written.collator}, {rows})"
        advice.append(("TRL", f"import datasets, tokcore, trl; trl.{trainer}.train()"))
    return advice


FORMAT = ShardFormat(ParquetWriter, ParquetReader, _advice, loads_as="tables")
