"""What a selector provides, and what its stages can ask of the export."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.stage import Scratch, Stage, Value
from tokcore.export.epochs import EpochOrder
from tokcore.export.options import ExportOptions
from tokcore.export.plan import ExportPlan
from tokcore.export.shape import Shape
from tokcore.export.sources import SourceDataset
from tokcore.run.splits import TRAIN


class Load(NamedTuple):
    """What the pieces of an export hold."""

    documents: int
    new_documents: int  # Fewer only in an append.
    tokens: float
    name_bytes: int  # The most that evidence takes to name a document.


class ScratchUse(NamedTuple):
    """The most bytes that a selector's stages write."""

    lasting: float  # Until the export ends.
    passing: float  # At any one time, of what its stages free.
    exchanges: int
    on_drops: float = 0  # It lasts too, but a document that one selector drops is not another's.
    in_workers: float = 0  # In the workers' own files for all the pieces, if that can be more than `passing`.


class Selector(NamedTuple):
    """Its functions are called from several threads, so they keep what they learn in `Scratch` files."""

    reason: str  # The reason under which the documents that it drops are counted.
    is_wanted: Callable[[ExportOptions], bool]
    # Given a split and the number of a piece: how many copies to take of each of its documents. True counts as one.
    copies: Callable[[ExportPlan, str, int], np.ndarray]
    stages: Sequence[Stage] = ()  # The work on the whole dataset that must come before `copies`.
    # Given also the rows of the piece that it drops: a string for each that says why, for the list of drops.
    evidence: Callable[[ExportPlan, str, int, np.ndarray], pa.Array] | None = None
    reasons: Callable[[ExportPlan, str, int, np.ndarray], pa.Array] | None = None  # Likewise, if it has finer ones.
    # Runs on the launcher before any work, and may refuse. What it gives counts in the export's fingerprint, and the
    # stages get it from `prepared`.
    prepare: Callable[[Sequence[SourceDataset], ExportOptions, Shape], Any] | None = None
    # For `export` in the manifest. Under the key `sources`, it can add to what that says of each source.
    findings: Callable[[ExportPlan], dict[str, Any]] | None = None
    # Its messages, from the `export` of any manifest, which may lack its findings. The summary's lines have a label.
    summary: Callable[[Mapping[str, Any], Callable[[str], str]], Iterable[tuple[str, str]]] | None = None
    warnings: Callable[[Mapping[str, Any]], Iterable[str]] | None = None
    sees_survivors: bool = False  # Whether its stages call `survivors`.
    samples: bool = False  # Whether it only draws a sample, so that its drops are no loss to warn of.
    needs_held_out: bool = False  # Whether it is left out of an export that cannot leak.
    # If it takes several copies of train: given the number of a piece, how to order them by epoch.
    epoch_order: Callable[[ExportPlan, int], EpochOrder] | None = None
    facts: Sequence[str] = ()  # The names of those that its stages get from `facts_of`, which the export then keeps.
    scratch: Callable[[ExportPlan, Load], ScratchUse] | None = None  # Needed if its stages write much.
    # With --append, `copies` is asked only about new documents. That is enough for a selector with no stages. One that
    # has stages is refused, unless they judge new documents against `plan.all_tasks()` and it says so here.
    appends: bool = False
    why_no_append: str = ""  # The cause, for that refusal.


def epochs_of(taken: Mapping[str, Any]) -> str:
    return "1 epoch" if taken["epochs"] == 1 else f"{taken['epochs']:.{3 if taken['epochs'] < 0.1 else 2}f} epochs"


def can_leak(splits: Collection[str]) -> bool:
    """Whether there is a held-out split, and a train split that could repeat it."""
    return TRAIN in splits and len(splits) > 1


def all_but(dropped: Callable[..., pa.RecordBatch], plan: ExportPlan, split: str, number: int) -> np.ndarray:
    """`copies`, given what gives a table of a piece's dropped documents, with their places as `row`."""
    wanted = np.ones(plan.sizes[split][number], bool)
    wanted[dropped(plan, split, number)["row"].to_numpy()] = False
    return wanted


def entries_for(rows: np.ndarray, dropped: pa.RecordBatch) -> pa.RecordBatch:
    """Of such a table, in the order of `rows`."""
    return dropped.take(pc.index_in(rows, dropped["row"]))


def survivors(plan: ExportPlan, reason: str, split: str, number: int) -> np.ndarray:
    """True for each of a piece's documents that the selectors before the one with this reason keep."""
    return survivors_before(reason).load(plan, split, number)


def survivors_before(reason: str) -> Scratch[np.ndarray]:
    return Scratch(f"before-{reason}", np.ndarray)


def prepared(plan: ExportPlan, reason: str, of: type[Value]) -> Value:
    """What `prepare` gave for the selector with this reason."""
    return _decoded(plan.folder.at(plan.path(reason)), of)  # type: ignore[arg-type]


@lru_cache(maxsize=1)  # A process does many tasks of one stage, and a note can take a second to set up.
def _decoded(path: str, of: type) -> Any:
    return msgspec.msgpack.decode(storage.read_bytes(path), type=of)
