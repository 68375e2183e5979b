"""What a job counts on its way: the ledger, its rejects, its engines' work, and what its steps have noted.

The ledger always adds up: read = written + dropped + rejected.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from itertools import zip_longest
from typing import Literal

import msgspec
from msgspec import field

from tokcore.core.errors import with_citations, without_citations

MAX_CLASSES = 1000


def _empty() -> dict[str, int]:
    return {}


class Counts(msgspec.Struct, frozen=True, omit_defaults=True):
    """JSON leaves out the last few while they are empty. The others have factories, so msgspec always writes them."""

    read: int = field(default_factory=int)
    written: int = field(default_factory=int)
    tokens: int = field(default_factory=int)  # Without padding.
    dropped: dict[str, int] = field(default_factory=_empty)
    rejected: dict[str, int] = field(default_factory=_empty)
    repaired: int = field(default_factory=int)
    truncated: int = field(default_factory=int)
    padding: int = field(default_factory=int)
    unknown: int = field(default_factory=int)  # Tokens.
    # None past MAX_CLASSES, where labels are hardly classes.
    classes: dict[str, int] | None = field(default_factory=_empty)
    trained: int | None = field(default_factory=lambda: None)  # Tokens with a loss. None if there are no labels.
    changed: dict[str, int] = {}  # Records whose text a step changed, by step.
    left_out: dict[str, int] = {}  # The parts of written conversations that their template left out, by kind.
    rewriters: tuple[str, ...] = ()  # The user's own steps that gave texts back, changed or not, and so may mask.
    # These are for the checks before a commit, and stay out of the manifest.
    spelt: dict[str, int] = {}  # About how many written records spell a special token, by token.
    spread: tuple[int, ...] = ()  # How the written records' keys are spread; see `splits.with_spread`.

    def __add__(self, other: "Counts") -> "Counts":
        classes = None if self.classes is None or other.classes is None else _merge(self.classes, other.classes)
        return Counts(
            self.read + other.read,
            self.written + other.written,
            self.tokens + other.tokens,
            _merge(self.dropped, other.dropped),
            _merge(self.rejected, other.rejected),
            self.repaired + other.repaired,
            self.truncated + other.truncated,
            self.padding + other.padding,
            self.unknown + other.unknown,
            classes if classes is not None and len(classes) <= MAX_CLASSES else None,
            None if self.trained is None and other.trained is None else (self.trained or 0) + (other.trained or 0),
            _merge(self.changed, other.changed),
            _merge(self.left_out, other.left_out),
            tuple(sorted({*self.rewriters, *other.rewriters})),
            _merge(self.spelt, other.spelt),
            tuple(map(sum, zip_longest(self.spread, other.spread, fillvalue=0))),
        )

    def as_published(self) -> "Counts":
        return msgspec.structs.replace(self, spelt={}, spread=())

    @property
    def total_dropped(self) -> int:
        return sum(self.dropped.values())

    @property
    def total_rejected(self) -> int:
        return sum(self.rejected.values())

    @property
    def adds_up(self) -> bool:
        return self.read == self.written + self.total_dropped + self.total_rejected

    def losses(self) -> str:
        """What was dropped and rejected, as a phrase for a message."""
        parts = [f"{count:,} dropped as {reason}" for reason, count in self.dropped.items()]
        return ", ".join(parts + [f"{count:,} rejected as {reason}" for reason, count in self.rejected.items()])


def _merge(left: Mapping[str, int], right: Mapping[str, int]) -> dict[str, int]:
    """Sorted and without zeros, so that the order of adding never shows in a manifest."""
    if not left and not right:
        return {}
    totals = ((key, left.get(key, 0) + right.get(key, 0)) for key in sorted(left.keys() | right.keys()))
    return {key: total for key, total in totals if total}


class Verdicts(msgspec.Struct, frozen=True):
    """Figures of a whole dataset of pairs or labelled completions. Unlike counts, those of its units do not add up."""

    contradicted: int  # Records that another has too, with the opposite verdict.
    chosen_is_longer: int  # Pairs. In tokens, or in characters if the dataset has no tokenizer.
    rejected_is_longer: int


class Reject(msgspec.Struct, frozen=True, omit_defaults=True):
    """A record that could not be read."""

    line: int
    reason: str
    detail: str  # What is wrong with it, and the cure if there is one.
    excerpt: str
    file: str = ""
    discreet: str | None = None  # `detail` without what it cites of the record, if it cites any.

    def logged(self, hides_text: bool) -> "Reject":
        if hides_text:
            return Reject(self.line, self.reason, self.discreet or self.detail, "", self.file)
        return msgspec.structs.replace(self, discreet=None)

    def describe(self) -> str:
        return f"{self.file}, line {self.line}: {self.detail}"


def reject(line: int, reason: str, detail: str, record: bytes | memoryview | str) -> Reject:
    head = record[:120]
    excerpt = head if isinstance(head, str) else bytes(head).decode(errors="backslashreplace")
    plain, discreet = with_citations(detail), without_citations(detail)
    return Reject(line, reason, plain, excerpt, discreet=None if plain == discreet else discreet)


class EngineUse(msgspec.Struct, frozen=True):
    """How much text an engine encoded. A tokenizer's engines all give equal ids, so no dataset records this."""

    name: str
    bytes: int
    why_slow: str | None = None  # Why no faster engine ran.


_job: ContextVar[tuple[int, list[EngineUse] | None]] = ContextVar("job", default=(0, None))


@contextlib.contextmanager
def in_job(size: int) -> Iterator[list[EngineUse]]:
    """Engines that are called inside this learn the size of the job's input, and add what they did to the list."""
    uses: list[EngineUse] = []
    outside = _job.set((size, uses))
    try:
        yield uses
    finally:
        _job.reset(outside)


def job_bytes() -> int:
    return _job.get()[0]


def record_use(name: str, size: int, why_slow: str | None = None) -> None:
    _, uses = _job.get()
    if size and uses is not None:
        uses.append(EngineUse(name, size, why_slow))


def summed(uses: Iterable[EngineUse]) -> list[EngineUse]:
    """The engine that did the most comes first."""
    totals = Counter[tuple[str, str | None]]()
    for use in uses:
        totals[use.name, use.why_slow] += use.bytes
    return [EngineUse(name, size, why_slow) for (name, why_slow), size in totals.most_common()]


class Read(msgspec.Struct, frozen=True, order=True, array_like=True):
    """Something outside its arguments that a user's step depends on. `steps/function/watcher.py` has the kinds."""

    step: str
    kind: Literal["named", "file", "glob", "variable", "wrote", "unknown"]
    name: str = ""
    state: str = ""  # A hash, or empty if there is no such thing.


class NearMiss(msgspec.Struct, frozen=True, order=True):
    """A record whose id is nearly one in a list."""

    listed_at: int  # The line in the list.
    list_name: str
    file: str
    line: int
    id: int = 0  # The listed one's hash.


class ListMatches(msgspec.Struct, frozen=True, omit_defaults=True):
    """Which ids of a list were found. It holds their hashes, and never the ids."""

    step: int = 0  # Among the job's `exclude` steps, from 0.
    ids: tuple[int, ...] = ()
    near: tuple[NearMiss, ...] = ()
    has_urls: bool = False  # Whether the values of some block were mostly URLs, which no list of domains fits.
    seen: bytes = b""  # Only in a block: its rows for the unit's file of the ids that are not listed.


class Notes(msgspec.Struct, frozen=True, omit_defaults=True):
    """What steps report beside their counts. It travels with the blocks, and ends in each unit's receipt."""

    reads: tuple[Read, ...] = ()
    matches: tuple[ListMatches, ...] = ()

    @classmethod
    def joined(cls, notes: Iterable["Notes"]) -> "Notes":
        """Sorted and without repeats, so that it does not show how the records were cut into blocks."""
        reads, by_step = set[Read](), dict[int, list[ListMatches]]()
        for each in notes:
            reads.update(each.reads)
            for found in each.matches:
                by_step.setdefault(found.step, []).append(found)
        matches = []
        for step, parts in sorted(by_step.items()):
            ids = {each for part in parts for each in part.ids}
            misses = sorted((miss for part in parts for miss in part.near), reverse=True)
            first = {miss.id: miss for miss in misses if miss.id not in ids}
            has_urls = any(part.has_urls for part in parts)
            matches.append(ListMatches(step, tuple(sorted(ids)), tuple(sorted(first.values())), has_urls))
        # msgspec leaves a default out of JSON only if it is that very object.
        return cls(tuple(sorted(reads)), tuple(matches)) if reads or matches else NO_NOTES

    def relocated(self, files: Mapping[str, str], lines: int = 0) -> "Notes":
        """With each file called as in `files`, and with `lines` added to its line numbers. It leaves out `seen`."""

        def moved(miss: NearMiss) -> NearMiss:
            return msgspec.structs.replace(miss, file=files.get(miss.file, miss.file), line=miss.line + lines)

        return Notes(
            self.reads, tuple(ListMatches(m.step, m.ids, tuple(map(moved, m.near)), m.has_urls) for m in self.matches)
        )


NO_NOTES = Notes()
