"""Facts about a finished dataset: its records' lengths, and any one record with its origin."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from tokcore.blocks import IDS, INNER_COLUMNS, LENGTH, LINE, MASK, SOURCE
from tokcore.encoders.encoder import FramedEncoder
from tokcore.encoders.loading import encoder_for
from tokcore.errors import UsageError, plural
from tokcore.job import EncodeOptions
from tokcore.manifest import Manifest
from tokcore.options import Group, build, options_of
from tokcore.shards.entry import Shard
from tokcore.shards.folder import Folder
from tokcore.shards.reader import ShardReader


def recorded_options(manifest: Manifest, group: type[Group]) -> Group:
    names = {each.name for each in options_of(group)}
    return build(group, {name: value for name, value in manifest.options.items() if name in names})


def own_encoder(folder: Folder, manifest: Manifest) -> FramedEncoder:
    """The dataset's tokenizer, from the copy of its files that the dataset keeps."""
    return encoder_for(manifest.tokenizer.spec_in(folder), recorded_options(manifest, EncodeOptions))


def reader_of(folder: Folder, manifest: Manifest, shard: Shard) -> ShardReader:
    return ShardReader(folder, shard, manifest.dtype, manifest.width)


class Lengths:
    """How many records have each length, in memory that does not grow with the dataset."""

    def __init__(self, folder: Folder, manifest: Manifest, shards: Iterable[Shard]) -> None:
        tally: Counter[int] = Counter()
        for shard in shards:
            values, counts = np.unique(reader_of(folder, manifest, shard).lengths(), return_counts=True)
            tally.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        self.values = np.array(sorted(tally), np.int64)
        self.counts = np.array([tally[value] for value in sorted(tally)], np.int64)

    def summary(self) -> dict[str, float]:
        """A percentile is the least length that so many of the records do not exceed."""
        if not len(self.values):
            return {}
        running = np.cumsum(self.counts)
        ranks = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
        found = {
            name: int(self.values[np.searchsorted(running * 100, rank * running[-1])]) for name, rank in ranks.items()
        }
        return found | {"mean": round(float(self.values @ self.counts / running[-1]), 1)}


def describe_record(folder: Folder, manifest: Manifest, split: str, number: int) -> dict[str, Any]:
    """A record's ids, its decoded text without padding, its other fields, and where it came from."""
    row = number
    for shard in manifest.splits[split]:
        if row < shard.records:
            break
        row -= shard.records
    else:
        raise UsageError(f"There is no record {number}: {split} has {plural(number - row, 'record')}, counted from 0.")
    record = reader_of(folder, manifest, shard).read(row, row + 1).to_pylist()[0]
    paths = {file.name: file.path for file in manifest.inputs}
    return {
        "number": number,
        "shard": shard.path,
        "source": paths.get(record.get(SOURCE), record.get(SOURCE)),
        "line": record.get(LINE),
        "text": own_encoder(folder, manifest).decode(record[IDS][: record[LENGTH]]),
        "length": record[LENGTH],
        IDS: record[IDS],
        "fields": {name: value for name, value in record.items() if name not in (IDS, MASK, *INNER_COLUMNS)},
    }
