"""What a selector provides, and what its stages can ask of the export."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from tokcore import storage
from tokcore.core.stage import Stage, Value
from tokcore.export.options import ExportOptions
from tokcore.export.plan import ExportPlan
from tokcore.export.shape import Shape
from tokcore.export.sources import SourceDataset
from tokcore.export.standing import verdicts_on
from tokcore.export.task import Task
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
    # It needs one of these two. `copies` gets a split and the number of a piece, and says how many copies to take of
    # each of its documents. True counts as one. `drops` gives `verdicts_on` the rows that go, each once, with evidence.
    # If it has both they must agree, and `copies` is asked wherever no evidence is needed.
    copies: Callable[[ExportPlan, str, int], np.ndarray] | None = None
    drops: Callable[[Task], pa.RecordBatch] | None = None
    # The work on the whole dataset that must come before that. Each `do` gets a `Task`. The first stage's also gets
    # the survivors: for each of the piece's documents, whether the earlier selectors keep it.
    stages: Sequence[Stage] = ()
    # Runs on the launcher before any work, and may refuse. What it gives counts in the export's fingerprint, and the
    # stages get it from `prepared`.
    prepare: Callable[[Sequence[SourceDataset], ExportOptions, Shape], Any] | None = None
    # For `export` in the manifest. Under the key `sources`, it can add to what that says of each source.
    findings: Callable[[ExportPlan], dict[str, Any]] | None = None
    # Its messages, from the `export` of any manifest, which may lack its findings. The summary's lines have a label.
    summary: Callable[[Mapping[str, Any], Callable[[str], str]], Iterable[tuple[str, str]]] | None = None
    warnings: Callable[[Mapping[str, Any]], Iterable[str]] | None = None
    samples: bool = False  # Whether it only draws a sample, so that its drops are no loss to warn of.
    needs_held_out: bool = False  # Whether it is left out of an export that cannot leak.
    facts: Sequence[str] = ()  # The names of those that its stages get from `facts_of`, which the export then keeps.
    scratch: Callable[[ExportPlan, Load], ScratchUse] | None = None  # Needed if its stages write much.
    # With --append, it is asked only about new documents. That is enough for a selector with no stages. One that
    # has stages is refused, unless they judge new documents against `plan.all_tasks()` and it says so here.
    appends: bool = False
    why_no_append: str = ""  # The cause, for that refusal.

    def keeps(self, task: Task) -> np.ndarray:
        """For each of a piece's documents, whether it takes any copy."""
        return self.copies(task.plan, task.split, task.number) > 0 if self.copies else self.judge(task)[0]

    def judge(self, task: Task) -> tuple[np.ndarray, pa.RecordBatch]:
        """The copies to take of each of a piece's documents, and the verdicts on those that get none."""
        if self.drops:
            verdicts = self.drops(task)
            return np.bincount(verdicts["place"].to_numpy(), minlength=task.size) == 0, verdicts
        assert self.copies
        copies = self.copies(task.plan, task.split, task.number).astype(np.uint32)
        return copies, verdicts_on(np.flatnonzero(copies == 0), self.reason)


def epochs_of(taken: Mapping[str, Any]) -> str:
    return "1 epoch" if taken["epochs"] == 1 else f"{taken['epochs']:.{3 if taken['epochs'] < 0.1 else 2}f} epochs"


def can_leak(splits: Collection[str]) -> bool:
    """Whether there is a held-out split, and a train split that could repeat it."""
    return TRAIN in splits and len(splits) > 1


def prepared(plan: ExportPlan, reason: str, of: type[Value]) -> Value:
    """What `prepare` gave for the selector with this reason."""
    return _decoded(plan.location(reason), of)  # type: ignore[arg-type]


@lru_cache(maxsize=1)  # A process does many tasks of one stage, and a note can take a second to set up.
def _decoded(path: str, of: type) -> Any:
    return msgspec.msgpack.decode(storage.read_bytes(path), type=of)
