"""What the commands that look into a dataset share: walking its shards, and its inputs, lengths and records."""

import contextlib
import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import count, groupby, pairwise
from typing import Any, TypeVar

import msgspec
import numpy as np
import pyarrow as pa

from tokcore import storage
from tokcore.core.columns import FURTHER_TEXTS, LENGTH, NO_LOSS, PART, TAGS
from tokcore.core.errors import TokcoreError, UsageError, plural, short
from tokcore.core.schema import Schema, unpadded_tokens
from tokcore.core.units import InputFile
from tokcore.dataset.first_files import first_files
from tokcore.dataset.manifest import CountedFile, InputTotal, Manifest, own_encoder, reader_of, totals_by_folder
from tokcore.dataset.open_shards import OpenShards
from tokcore.dataset.versions import Version
from tokcore.encoders.encoder import FramedEncoder
from tokcore.run.erasure import Stain, Stains
from tokcore.run.recognition import Stamps, unchanged_source
from tokcore.shards.folder import Folder, Shard
from tokcore.shards.reader import ShardReader
from tokcore.shards.trainer_columns import as_values, for_trainers

_LENGTHS_AT_ONCE = 2 << 20
_MOST_HASHED_BYTES = 256 << 20  # Of a source, to say whether it has changed.
_PERCENTILES = {"min": 0, "p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}

Item = TypeVar("Item")
Counted = CountedFile | InputTotal


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """All the items, or `most` of them at even distances."""
    taken = min(most, len(items))
    return [items[len(items) * number // taken] for number in range(taken)]


def numbered(shards: Iterable[Shard]) -> Iterator[tuple[Shard, int]]:
    """Each shard, with the number that its first record has in its split."""
    before = Counter[str]()
    for shard in shards:
        yield shard, before[shard.split]
        before[shard.split] += shard.records


def batches_in(reader: ShardReader, size: int, columns: Collection[str] | None) -> Iterator[pa.RecordBatch]:
    """A whole shard, `size` records at a time."""
    for start in range(0, reader.shard.records, size):
        yield reader.read(start, min(start + size, reader.shard.records), columns)


def has_changed(file: InputFile, stamps: Stamps) -> bool:
    """A reader of the dataset may have no access to its sources, and then nothing is known."""
    with contextlib.suppress(TokcoreError):
        return not unchanged_source(file, stamps, _MOST_HASHED_BYTES)
    return False


def changed_note(path: str) -> str:
    return f"{short(path)} has changed or gone since it was read, so that line may be another now"


def input_totals(manifest: Manifest) -> list[InputTotal]:
    return manifest.by_input or totals_by_folder(manifest.inputs)


def input_tables(manifest: Manifest) -> dict[str, Sequence[Counted]]:
    """What each file gave. Before that comes what each --input gave, where that says something else."""
    totals, files = input_totals(manifest), manifest.inputs
    return {"input": totals, "file": files} if 1 < len(totals) < len(files) else {"file": files}


def largest(counted: Sequence[Counted], most: int) -> list[Counted]:
    """Those with the most tokens, in their own order. Any that have no figures are left out."""
    known = [each for each in counted if each.tokens is not None]
    return [known[i] for i in sorted(heapq.nlargest(most, range(len(known)), lambda i: known[i].tokens or 0))]


def uncounted_note(manifest: Manifest) -> str | None:
    lacking = sum(file.records is None for file in manifest.inputs)
    if not lacking:
        return None
    cure = "; a run with --rebuild counts them" if manifest.made_by == "run" else ""
    return f"the dataset has no figures for {lacking:,} of its {plural(len(manifest.inputs), 'input file')}{cure}"


class Bar(msgspec.Struct, frozen=True):
    label: str
    records: int


class Lengths:
    """How many records have each length, in memory that does not grow with the dataset."""

    def __init__(self, folder: Folder, manifest: Manifest, shards: Iterable[Shard]) -> None:
        def tally_of(shard: Shard) -> Counter[int]:
            found = Counter[int]()
            for records in batches_in(reader_of(folder, manifest, shard), _LENGTHS_AT_ONCE, [LENGTH]):
                values, counts = np.unique(records[LENGTH].to_numpy(), return_counts=True)
                found.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
            return found

        tally: Counter[int] = Counter()
        for each in storage.for_each(folder.root, tally_of, shards):
            tally.update(each)
        self.values = np.array(sorted(tally), np.int64)
        self.counts = np.array([tally[value] for value in sorted(tally)], np.int64)

    def summary(self) -> dict[str, float]:
        """A percentile is the least length that so many of the records do not exceed."""
        if not len(self.values):
            return {}
        found = np.quantile(self.values, list(_PERCENTILES.values()), weights=self.counts, method="inverted_cdf")
        mean = round(float(self.values @ self.counts / self.counts.sum()), 1)
        return dict(zip(_PERCENTILES, found.tolist(), strict=True), mean=mean)

    def histogram(self, most: int) -> list[Bar]:
        """Bins of one round width up to the 99th percentile. The last takes the tail, which would flatten the rest."""
        if not (summary := self.summary()):
            return []
        low, high, end = (int(summary[name]) for name in ("min", "p99", "max"))
        widths = (int(digit * 10**power) for power in count() for digit in (1, 2, 2.5, 5))
        width = next(each for each in widths if high // each - low // each < most)
        first, last = low // width, high // width
        tally = np.bincount(np.minimum(self.values // width, last) - first, self.counts)
        edges = [low, *range((first + 1) * width, last * width + 1, width), end + 1]
        labels = (f"{start:,}-{stop - 1:,}" if stop - 1 > start else f"{start:,}" for start, stop in pairwise(edges))
        return [Bar(label, int(records)) for label, records in zip(labels, tally, strict=True)]


class Split:
    """One split of a dataset's version. It reads nothing until it is asked, and loads the tokenizer only once."""

    def __init__(self, version: Version, name: str) -> None:
        self.version, self.name = version, name
        self.folder, self.manifest, _ = version
        self.shards = self.manifest.splits.get(name, [])
        self.opened = OpenShards(self.folder, self.manifest, name, None)
        self.records = self.opened.index.records

    @cached_property
    def encoder(self) -> FramedEncoder | None:
        return own_encoder(self.folder, self.manifest) if self.manifest.tokenizer and self.shards else None

    @cached_property
    def lengths(self) -> Lengths:
        return Lengths(self.folder, self.manifest, self.shards)

    @cached_property
    def stain(self) -> Stain | None:
        """If its shards hold records that have been excluded since, nothing of any record may be shown."""
        stain = Stains().of(self.version)
        return None if stain and stain.is_only_quoted else stain

    def locate(self, number: int) -> tuple[ShardReader, int]:
        """A reader of the shard that holds a record, and the record's row there."""
        if number >= self.records:
            there = plural(self.records, "record")
            raise UsageError(f"There is no record {number}: {self.name} has {there}, counted from 0.")
        place, row = self.opened.index.locate(number)
        return reader_of(self.folder, self.manifest, self.opened.index.entry(place)), row

    def describe(self, number: int) -> dict[str, Any]:
        """A record's ids, its decoded text without padding, its other fields, and where it came from."""
        reader, row = self.locate(number)
        stored, schema, origins = reader.read(row, row + 1), reader.schema, self.opened.origins(number)
        origin = origins[0] if origins and not schema.is_packed else {}
        main = {schema.main.name, schema.main.attention_mask} if schema.sequences else {schema.text}
        fields = [name for name in stored.schema.names if name in schema.for_trainers and name not in main]
        described = {
            "number": number,
            "shard": reader.shard.path,
            "source": origin.get("source"),
            "line": origin.get("line"),
            "changed_sources": self._changed({each["source"] for each in origins}),
            "length": stored[LENGTH][0].as_py(),
            "fields": {name: as_values(stored[name])[0] for name in fields},
        }
        if origins and schema.is_packed:
            described["origins"] = origins
        if self.encoder:
            described |= _decoded(stored, schema, self.encoder, self.manifest.settings.label_names)
        elif schema.text:
            described["text"] = stored[schema.text][0].as_py()
        return described

    def _changed(self, paths: Collection[str]) -> list[str]:
        files = {file.path: file for file in first_files(self.folder, self.manifest) if file.path in paths}
        stamps = Stamps(self.folder)
        return [path for path, file in files.items() if has_changed(file, stamps)]


def _decoded(stored: pa.RecordBatch, schema: Schema, encoder: FramedEncoder, classes: list[str]) -> dict[str, Any]:
    """One record's sequences, as ids and as text."""
    record, main = stored.to_pylist()[0], schema.main
    ids = record[main.name][: record[LENGTH]]
    described = {"text": encoder.decode(ids), main.name: record[main.name]}
    shown = for_trainers(stored, schema)
    described |= {each.labels: shown[each.labels][0].as_py() for each in schema.sequences if each.labels}
    if schema.parts:
        described |= {name: shown[name][0].as_py() for name in schema.ids_of_parts}
        parts = zip(_parts(ids, record[PART], encoder), dict.fromkeys(record[PART]), strict=True)
        described["parts"] = [part | {"name": schema.parts[number]} for part, number in parts]
    elif main.loss_mask:
        described["parts"] = _parts(ids, record[main.loss_mask][: len(ids)], encoder)
    elif TAGS in record:
        tagged = [(token, tag) for token, tag in zip(ids, record[TAGS], strict=False) if tag != NO_LOSS]
        described["tags"] = " ".join(
            f"{encoder.decode([token]).strip()}={classes[tag] if classes else tag}" for token, tag in tagged
        )
    roles = {each.sequence.name: each.role for each in FURTHER_TEXTS}
    for each in schema.further:
        described[roles.get(each.name, each.name)] = encoder.decode(unpadded_tokens(stored, each).values)
    return described


def _parts(ids: list[int], mask: list[int], encoder: FramedEncoder) -> list[dict[str, Any]]:
    """The record cut wherever the loss, or a part, begins or ends."""
    parts, done, before = [], 0, ""
    for trained, run in groupby(mask):
        tokens = len(list(run))
        # With all that comes before, since a decoder may drop the space that a text begins with.
        upto = encoder.decode(ids[: done + tokens])
        text = upto[len(before) :] if upto.startswith(before) else encoder.decode(ids[done : done + tokens])
        parts.append({"trained": bool(trained), "tokens": tokens, "text": text})
        done, before = done + tokens, upto
    return parts
