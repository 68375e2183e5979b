"""A record's split follows from a hash of its text as it was read, so it stays put as the corpus and the job grow."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from tokcore.core.blocks import Block, arrow_strings, reject_row
from tokcore.core.columns import DRAW, PROMPT, TEXT, step_field
from tokcore.core.counts import Counts
from tokcore.core.errors import InputError, UsageError
from tokcore.run.options import WriteOptions
from tokcore.sources.files import FoundInputs
from tokcore.sources.values import convert, is_absent
from tokcore.steps.step import Step, field_values

TRAIN = "train"
_BUCKETS = 64
_SURPRISE = 14  # Chance gives a share as far off as this allows about once in e**14 datasets, which is over a million.
_HARMLESS = 0.1  # A share that is off by less than this part of itself serves, whatever the cause.


class DrawSplits(Step):
    """Runs before a job's own steps."""

    use = name = "splits"

    def __init__(self, options: WriteOptions) -> None:
        self._options, self.fields = options, [options.split_by] if options.split_by else []

    def apply(self, block: Block) -> Block:
        return block if kept_split(block) else with_draws(block, self._options)


def kept_split(block: Block) -> str | None:
    """Records from a dataset of text stay in their split."""
    return block.unit.split if block.unit else None


def require_something_to_split(inputs: FoundInputs, options: WriteOptions) -> None:
    """Refuses a --split that would do nothing, unless it only repeats the one that the datasets were made with."""
    if not options.split or not all(file.shard and file.shard.split for file in inputs.files):
        return
    for folder, manifest, _ in (each.version for each in inputs.datasets):
        if any(manifest.options.get(name) != getattr(options, name) for name in ("split", "split_by", "split_seed")):
            raise UsageError(
                f"{folder.root} keeps its splits ({', '.join(manifest.splits)}), so --split has nothing to divide. "
                "Leave it out here, or change it in the run that makes that dataset."
            )


def with_draws(block: Block, options: WriteOptions) -> Block:
    names = block.records.schema.names
    if options.split_by:
        block, keys = _groups_in(block, options.split_by)
    else:
        keys = block.records[PROMPT if PROMPT in names else TEXT]
    salt = b"%d\n" % options.split_seed if options.split_seed else b""
    # Arrow has no stable hash kernel, and anybody can repeat SHA-256.
    digests = b"".join([hashlib.sha256(salt + key).digest() for key in keys.cast(pa.binary()).to_pylist()])
    draws = np.frombuffer(digests, ">u8")[::4].astype(np.uint64)
    return replace(block, records=block.records.append_column(DRAW, pa.array(draws)))


def _groups_in(block: Block, field: str) -> tuple[Block, pa.Array]:
    """Rejects the records with no value, and gives the others' groups. 7 and "7" are one, as in a CSV file."""
    records = block.records
    if {step_field(field), field}.isdisjoint(records.schema.names):  # Only in a user's own pipeline.
        raise UsageError(f"The records have no field {field!r} to split by. Give it to ReadBlocks as a keep_field.")
    values = field_values(block, field)
    whole = (int(each) if isinstance(each, float) and each.is_integer() else each for each in values)
    keys = ["" if is_absent(each) else convert(each, "string").strip() for each in whole]
    if lacking := [row for row, key in enumerate(keys) if not key]:
        detail = (
            f"the field {field!r} is empty or missing, so the record is in no group. Fill it in, or check --split-by."
        )
        block = block.rejecting({row: reject_row(block, row, "missing_field", detail) for row in lacking})
    return block, arrow_strings(list(filter(None, keys)))[0]


def divide(block: Block, shares: Mapping[str, float]) -> Iterator[tuple[str, pa.RecordBatch]]:
    """The held-out splits take consecutive stretches of [0, 1), in the order of `shares`."""
    records, kept = block.records, kept_split(block)
    if kept or not shares:
        yield kept or TRAIN, records
        return
    chosen = np.searchsorted(np.cumsum(list(shares.values())), records[DRAW].to_numpy() / 2.0**64, side="right")
    for index, name in enumerate([*shares, TRAIN]):
        yield name, records.filter(chosen == index)


def with_spread(block: Block, options: WriteOptions) -> Block:
    """Counts the records in each of some buckets, by bits of the hash that no split depends on.

    Records that share a key share a bucket, so uneven buckets show how large the groups are that move together.
    """
    if not options.split or kept_split(block):
        return block
    if DRAW not in block.records.schema.names:  # A user's own pipeline is split by the text that reaches its writer.
        block = with_draws(block, options)
    spread = np.bincount((block.records[DRAW].to_numpy() % _BUCKETS).astype(np.int64), minlength=_BUCKETS)
    return replace(block, counts=block.counts + Counts(spread=tuple(spread.tolist())))


def require_likely_shares(sizes: Mapping[str, int], shares: Mapping[str, float], spread: tuple[int, ...]) -> None:
    total = sum(sizes.values())
    if not shares or not total or sum(spread) < total:  # Records that kept their split were not drawn.
        return
    squared_groups = max(total, float(np.var(spread, ddof=1)) * _BUCKETS)
    independent = total**2 / squared_groups
    for name, asked in shares.items():
        found = sizes[name] / total
        divergence = sum(a * math.log(a / b) for a, b in ((found, asked), (1 - found, 1 - asked)) if a)
        if independent * divergence > _SURPRISE and abs(found - asked) > _HARMLESS * asked:
            raise InputError(
                f"The split {name} would get {found:.2%} of the {total:,} records where {asked:.2%} were asked for, "
                "which chance cannot explain. The input may have been chosen or sorted by the same hash, SHA-256. "
                "Nothing was published. Give --split-seed with any number but 0, and --overwrite if a dataset is there."
            )
    if not sizes[TRAIN] and total > 1:
        raise InputError(
            f"All {total:,} records would be held out, and none be left to train on. Records that share a prompt, a "
            "text or a --split-by value share a split. Give --split-by a field with more values, or a --split-seed."
        )
