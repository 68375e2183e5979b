"""A block is what moves between transforms: some records of one unit, with their part of the ledger."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.columns import CHAT, LINE, SOURCE, TEXT, is_reserved, is_within, step_field
from tokcore.core.counts import NO_NOTES, Counts, EngineUse, Notes, Reject, reject
from tokcore.core.errors import UsageError
from tokcore.core.ragged import edges_of_equals, places_in_rows
from tokcore.core.units import Unit

BLOCK_BYTES = 1 << 20


class Dropped(NamedTuple):
    reason: str
    rows: np.ndarray  # Among the records as they were read.
    exact: bool  # If not, each row is only one of those on its record's line.
    numbers: pa.RecordBatch  # Their numeric fields, by which a preview finds those that just missed a threshold.


class Origins(NamedTuple):
    sources: pa.DictionaryArray
    lines: pa.Array
    sizes: pa.Array  # Of each text, in bytes.


@dataclass(frozen=True, eq=False)
class Trail:
    """What a block remembers of its records as they were read, so that a dropped one can be found again."""

    read: int
    origins: Origins | None = None  # None for a user's own strings.
    left: np.ndarray | None = None  # The rows that are still in the block. None for all of them.
    exact: bool = True
    dropped: tuple[Dropped, ...] = ()
    changed: Mapping[str, np.ndarray] = field(default_factory=dict)  # By step, a mask of the rows.

    @classmethod
    def of(cls, records: pa.RecordBatch) -> "Trail":
        names = set(records.schema.names)
        if not {SOURCE, LINE} <= names or names.isdisjoint((TEXT, CHAT)):
            return cls(len(records))
        sizes = pc.binary_length(texts_as_read(records)).fill_null(0)
        return cls(len(records), Origins(records[SOURCE], records[LINE], sizes))

    @property
    def rows(self) -> np.ndarray:
        return np.arange(self.read) if self.left is None else self.left

    def following(self, records: pa.RecordBatch) -> "Trail":
        """Catches up with records that were rejected, or cut into parts, by looking up their lines."""
        if len(records) == (self.read if self.left is None else len(self.left)):
            return self
        if self.origins is None or not {SOURCE, LINE} <= set(records.schema.names):
            return Trail(len(records))
        then = _places(self.origins.sources, self.origins.lines)
        found = pc.index_in(_places(records[SOURCE], records[LINE]), then)
        if found.null_count:  # A user's pipeline has made up records, so the drops can only be counted.
            return Trail(len(records))
        if len(then.unique()) == len(then):
            return replace(self, left=found.to_numpy(), exact=True)
        # Records that share a line cannot be told apart, but a mask needs each to have a row of its own.
        firsts, places = found.to_numpy(), then.to_numpy()
        rows = np.minimum(firsts + places_in_rows(np.diff(edges_of_equals(firsts))), self.read - 1)
        return replace(self, left=np.where(places[rows] == places[firsts], rows, firsts), exact=False)

    def without(self, faults: Mapping[str, np.ndarray], wanted: np.ndarray, records: pa.RecordBatch) -> "Trail":
        fields = (each for each in records.schema if each.type in (pa.int64(), pa.float64()))
        rows, numbers = self.rows, records.select([each.name for each in fields if not is_reserved(each.name)])
        dropped = (Dropped(reason, rows[fault], self.exact, numbers.filter(fault)) for reason, fault in faults.items())
        return replace(self, left=rows[wanted], dropped=(*self.dropped, *dropped))


def texts_as_read(records: pa.RecordBatch) -> pa.Array:
    """A conversation has no text when it is read, so its JSON stands for it."""
    return records[TEXT if TEXT in records.schema.names else CHAT]


def _places(sources: pa.DictionaryArray, lines: pa.Array) -> pa.Array:
    return pa.array(lines.to_numpy() * len(sources.dictionary) + sources.indices.to_numpy())


class Position(NamedTuple):
    """Where a block stands in its unit. The writer uses it to notice a block that is lost or out of order."""

    number: int = 0
    is_last: bool = True
    lines: int = 0  # Lines of the source that it covers. Line numbers count from the unit's start.
    part: int = 1  # Of `parts`, where a block would have grown too large in one piece.
    parts: int = 1
    digests: tuple[str, ...] = ()  # In the last block: the SHA-256 of the unit's bytes in each file.


class History(NamedTuple):
    """What was done to a block. A user's own pipeline has no job behind it, so its manifest is made from this."""

    options: Mapping[str, Any] = {}
    unedited: pa.RecordBatch | None = None  # The block's records, for as long as only tokcore's code has made them.
    engines: Sequence[EngineUse] = ()  # Those that made its ids.
    codes: tuple[str, ...] = ()  # Added fields that hold a classifier's own labels, which no mask is to change.


_NEW, _ALONE, _NO_HISTORY = Trail(0), Position(), History()


@dataclass(frozen=True)
class Block:
    """About a megabyte of consecutive records. It never changes: its methods give a new block.

    >>> def shout(block: Block) -> Block:
    ...     block = block.keep(pc.greater(pc.utf8_length(block.texts), 3), "too_short")
    ...     return block.with_texts(pc.utf8_upper(block.texts))

    `texts`, `records`, `keep`, `drop`, `with_texts` and `with_field` are public. The rest is tokcore's own.
    """

    records: pa.RecordBatch
    counts: Counts
    rejects: Sequence[Reject] = ()
    unit: Unit | None = None  # None for a user's own strings, which have no order or source.
    position: Position = _ALONE
    input_bytes: int = 0  # Of the unit, for showing progress.
    step: str = "filtered"  # The reason for a drop that names none.
    history: History = field(default=_NO_HISTORY, compare=False, repr=False)
    notes: Notes = field(default=NO_NOTES, compare=False, repr=False)
    trail: Trail = field(default=_NEW, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.trail is _NEW:
            object.__setattr__(self, "trail", Trail.of(self.records))

    @property
    def texts(self) -> pa.Array:
        """An Arrow array with each record's text. None is null."""
        return self.records[TEXT]

    def keep(self, wanted: Any, dropped: str | None = None) -> "Block":
        """The records for which the boolean array `wanted` is true.

        The others are counted under the reason `dropped`, which by default is the step's name.
        """
        if isinstance(dropped, Mapping):
            raise UsageError("keep takes one reason. For several, call drop({reason: mask, ...}).")
        return self.drop({self.step if dropped is None else dropped: ~self._mask(wanted, "keep")})

    def drop(self, faults: Mapping[str, Any]) -> "Block":
        """Drops each record under the first reason whose boolean array is true for it. A null is false."""
        wanted, first = np.ones(len(self.records), bool), {}
        for reason, mask in faults.items():
            if not isinstance(reason, str):
                raise UsageError(f"The reason for a drop must be a string, not {reason!r}.")
            fault = self._mask(mask, "drop") & wanted
            if fault.any():
                first[reason] = fault
                wanted &= ~fault
        if not first:
            return self
        counts = Counts(dropped={reason: int(np.count_nonzero(fault)) for reason, fault in first.items()})
        trail = self.trail.following(self.records).without(first, wanted, self.records)
        kept = replace(self, records=self.records.filter(wanted), counts=self.counts + counts, trail=trail)
        return kept.marked_unedited(self.is_unedited)

    def _mask(self, values: Any, method: str) -> np.ndarray:
        if isinstance(values, np.ndarray) and values.dtype == bool and values.shape == (len(self.records),):
            return np.ma.filled(values, False)
        mask = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, pa.bool_())
        if mask.type != pa.bool_():
            raise UsageError(f"{method} takes true or false for each record, not {mask.type}.")
        return self._one_a_record(mask, method).fill_null(False).to_numpy(zero_copy_only=False)

    def with_texts(self, texts: Any) -> "Block":
        """The same records with other texts: an Arrow array, a list or a Series. A null becomes an empty text.

        Those that differ are counted as changed by the step, once each.
        """
        if isinstance(texts, str):
            raise UsageError("with_texts takes a text for each record, not one string.")
        strings, repaired = (texts, 0) if isinstance(texts, pa.Array | pa.ChunkedArray) else arrow_strings(texts)
        strings = self._one_a_record(strings, "with_texts").cast(pa.string()).fill_null("")
        differs = pc.not_equal(strings, self.texts).fill_null(True).to_numpy(zero_copy_only=False)
        records = self.records.set_column(self.records.schema.get_field_index(TEXT), TEXT, strings)
        return self.with_changes(records, differs, self.step, repaired)

    def with_changes(self, records: pa.RecordBatch, differs: np.ndarray, step: str, repaired: int = 0) -> "Block":
        """The same records with other values. Those that differ are counted, unless `step` has changed them before."""
        trail = self.trail.following(records)
        rows = trail.rows[differs]
        mask = trail.changed[step].copy() if step in trail.changed else np.zeros(trail.read, bool)
        counts = self.counts + Counts(repaired=repaired, changed={step: int(np.count_nonzero(~mask[rows]))})
        mask[rows] = True
        trail = replace(trail, changed={**trail.changed, step: mask})
        return replace(self, records=records, counts=counts, trail=trail)

    def with_field(self, name: str, values: Any) -> "Block":
        """The same records with one more field, from an Arrow array, a NumPy array or a list. NaN becomes null.

        The dataset stores it, and later steps get it in place of an input field of that name.
        """
        if is_reserved(name) or name in self.records.schema.names:
            raise UsageError(f"with_field cannot add {name!r}, since that name is taken. Choose another name.")
        column = _as_field(self._one_a_record(_as_arrow(name, values), "with_field"))
        replaced = [each for each in self.records.schema.names if is_within(each, step_field(name))]
        return replace(self, records=self.records.drop_columns(replaced).append_column(name, column))

    def _one_a_record(self, values: pa.Array | pa.ChunkedArray, method: str) -> pa.Array:
        if len(values) != len(self.records):
            raise UsageError(f"{method} got {len(values):,} values for a block of {len(self.records):,} records.")
        return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values

    @property
    def first_reject(self) -> Reject | None:
        return min(self.rejects, key=lambda each: (each.file, each.line), default=None)

    @property
    def is_unedited(self) -> bool:
        """Whether the records follow from their source and the recorded options alone."""
        return self.history.unedited is self.records

    def marked_unedited(self, truly: bool = True) -> "Block":
        return replace(self, history=self.history._replace(unedited=self.records if truly else None))

    def origin(self, row: int) -> tuple[str, int]:
        """The path of a record's file, and its line, which counts from the unit's start."""
        if self.unit is None:
            return "the pipeline's strings", 0
        name = self.records[SOURCE][row].as_py()
        # A record of a text dataset has only the name of its first file here.
        path = next((file.path for file in self.unit.files if file.name == name), name)
        return path, self.records[LINE][row].as_py()

    def with_rejects(self, rejects: Sequence[Reject]) -> "Block":
        counts = self.counts + Counts(rejected=Counter(each.reason for each in rejects))
        return replace(self, counts=counts, rejects=[*self.rejects, *rejects])

    def rejecting(self, rejects: Mapping[int, Reject]) -> "Block":
        """Takes out the records in these rows, and counts them as rejected."""
        if not rejects:
            return self
        records = self.records.filter(~np.isin(np.arange(len(self.records)), list(rejects)))
        return replace(self, records=records, trail=self.trail.following(records)).with_rejects([*rejects.values()])

    def noting(self, notes: Notes) -> "Block":
        return replace(self, notes=Notes(self.notes.reads + notes.reads, self.notes.matches + notes.matches))

    def with_codes(self, name: str, codes: Sequence[str | None]) -> "Block":
        """`with_field`, for strings that quote nothing of the record."""
        block = self.with_field(name, pa.array(codes, pa.string()))
        return replace(block, history=block.history._replace(codes=(*block.history.codes, name)))

    def made_with(self, **options: Any) -> "Block":
        return replace(self, history=self.history._replace(options={**self.history.options, **options}))

    def in_parts(self, most_records: int) -> list["Block"]:
        """The first part keeps the counts and the drops."""
        starts = range(0, max(len(self.records), 1), most_records)
        bare = replace(self, counts=Counts(), rejects=(), input_bytes=0, trail=replace(self.trail, dropped=()))
        parts = []
        for part, start in enumerate(starts, 1):
            position = self.position._replace(lines=0 if start else self.position.lines, part=part, parts=len(starts))
            records = self.records.slice(start, most_records)
            parts.append(replace(bare if start else self, records=records, position=position))
        return parts


def _as_arrow(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str | Mapping):
        raise UsageError(f"with_field takes a value for each record, not one {type(values).__name__}.")
    if isinstance(values, list | tuple) or getattr(values, "ndim", 1) > 1:  # Arrow cannot mix NumPy's types.
        values = [each.tolist() if hasattr(each, "tolist") else each for each in values]
    try:
        return pa.array(values)
    except (pa.ArrowException, TypeError, OverflowError, UnicodeError) as error:
        raise UsageError(f"with_field takes values of one type, one for each record, which {name!r} is not.") from error


def _as_field(values: pa.Array) -> pa.Array:
    """Fields have one type for each kind of scalar."""
    if pa.types.is_floating(values.type):
        values = values.cast(pa.float64())
        return pc.if_else(pc.is_nan(values), None, values)
    if pa.types.is_integer(values.type):
        return values.cast(pa.int64())
    return values.cast(pa.string()) if values.type in (pa.large_string(), pa.string_view()) else values


def block_of_strings(texts: Sequence[str]) -> Block:
    strings, repaired = arrow_strings(texts)
    return Block(pa.record_batch({TEXT: strings}), Counts(read=len(texts), repaired=repaired))


def arrow_strings(texts: Sequence[str]) -> tuple[pa.Array, int]:
    """A lone surrogate, which UTF-8 cannot hold, becomes U+FFFD. Also gives how many texts had one."""
    try:
        return pa.array(texts, pa.string()), 0
    except UnicodeEncodeError:
        mended = [text and mend_surrogates(text) for text in texts]
        return pa.array(mended, pa.string()), sum(a != b for a, b in zip(texts, mended, strict=True))


def mend_surrogates(text: str) -> str:
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def reject_row(block: Block, row: int, reason: str, detail: str) -> Reject:
    """A reject for a record that was read, but that a later step cannot take."""
    path, line = block.origin(row)
    return msgspec.structs.replace(reject(line, reason, detail, block.texts[row].as_py()), file=path)
