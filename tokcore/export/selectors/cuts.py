"""--where and --top, which cut documents by a stored field.

--top finds each source's threshold exactly without holding all the values. In one stage each piece gives every n-th of
its values in order, which narrows the threshold down to a short stretch. In the next it gives all its values there.
"""

import contextlib
import math
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.stage import Scratch, Stage, Tick
from tokcore.export.field_values import require_field, values_by_shard
from tokcore.export.options import ExportOptions, read_top
from tokcore.export.plan import ExportPlan, Task
from tokcore.export.selectors.selector import Selector, all_but, entries_for, survivors
from tokcore.export.shape import Shape
from tokcore.export.sources import SourceDataset
from tokcore.run.splits import TRAIN
from tokcore.steps.options import Condition
from tokcore.steps.where import faults_in

_WHERE, _WEIGHTS_BY, _TOP = "where", "weights_by", "top"
_EVIDENCE_CHARS = 80
# Multiples of this, an odd number near 2**53 over the golden ratio, never repeat below 2**53 and spread evenly.
_SPREADER, _EXACT_FLOATS = 5_566_755_282_872_655, 1 << 53


def was_asked_for(reason: str) -> bool:
    """Whether documents with this reason failed a cut, as opposed to having no value for it."""
    return reason.partition(":")[0] in (_WHERE, _WEIGHTS_BY, _TOP) and not reason.endswith(
        (":missing", ":not_a_number")
    )


# --where, and the values that --weights-by leaves out. Each document is judged alone, so there is no stage.

_FAILURES = Scratch("where-failures", pa.RecordBatch)


def _require_conditions(sources: Sequence[SourceDataset], options: ExportOptions, shape: Shape) -> None:
    for each in options.where:
        how: dict[str, Any] = {"as_number": each.has_bounds, "compared_with": (*each.equals, *each.not_equals)}
        require_field("--where", each.field, sources, may_be_list=True, **how)


def _conditions(options: ExportOptions) -> Iterator[tuple[str, Condition]]:
    yield from ((_WHERE, each) for each in options.where)
    if options.weights_by:
        yield _WEIGHTS_BY, Condition(field=options.weights_by, equals=tuple(options.weights))


def _failures(plan: ExportPlan, split: str, number: int) -> pa.RecordBatch:
    """The rows of a piece that fail a condition, with their reasons and evidence. Later calls find them saved."""
    with contextlib.suppress(FileNotFoundError):
        return _FAILURES.load(plan, split, number)
    piece, found = plan.piece(split, number), []
    passes = np.ones(len(piece), bool)
    for option, condition in _conditions(plan.options):
        for place, values in values_by_shard(piece, plan.shape, condition.field):
            for rule, fault in faults_in(condition, values).items():
                rows = np.flatnonzero(fault & passes[place])
                passes[place][rows] = False
                firsts = values.texts.take(pc.index_in(pa.array(rows), pa.array(values.rows)))
                columns = rows + place.start, pa.repeat(f"{option}:{rule}", len(rows)), _has(condition.field, firsts)
                found.append(pa.record_batch(list(columns), ["row", "reason", "evidence"]))
    _FAILURES.save(plan, failures := pa.concat_batches(found), split, number)
    return failures


def _has(field: str, values: pa.Array) -> pa.Array:
    shown = pc.utf8_slice_codeunits(values.cast(pa.string()), 0, _EVIDENCE_CHARS)
    return pc.binary_join_element_wise(f"has {field} ", shown, "")


def _of_failures(column: str, plan: ExportPlan, split: str, number: int, rows: np.ndarray) -> pa.Array:
    return entries_for(rows, _failures(plan, split, number))[column]


WHERE = Selector(
    _WHERE,
    lambda options: bool(options.where or options.weights_by),
    partial(all_but, _failures),
    evidence=partial(_of_failures, "evidence"),
    reasons=partial(_of_failures, "reason"),
    prepare=_require_conditions,
)


# --top. A document's key is a complex number, since NumPy orders those by both parts. The real part is minus its value,
# so the best come first. The imaginary part differs for every document, and decides among equal values.


class _Stretch(NamedTuple):
    """Where a source's last kept key lies."""

    ranked: int  # The documents of train that have a value.
    kept: int
    edges: np.ndarray  # It is after the first, and no later than the second.


class _Cut(NamedTuple):
    ranked: int
    kept: int
    threshold: float | None = None  # None if no document of train has a value.
    last_tie: float = 0  # The imaginary part of the last kept key.
    cuts_ties: bool = False  # Whether some documents at the threshold are dropped.


_NUMBERS = Scratch("top-numbers", np.ndarray)  # A piece's values: NaN for none, and infinity for one that is no number.
_MARKS = Scratch("top-marks", dict[int, tuple[int, int, np.ndarray]])  # By source: its keys' count, n, and every n-th.
_STRETCHES = Scratch("top-stretches", list[_Stretch])
_INSIDE = Scratch("top-inside", dict[int, tuple[int, np.ndarray]])  # By source: the keys before it, and those in it.
_CUTS = Scratch("top-cuts", list[_Cut])


def _top(plan: ExportPlan) -> str:
    return read_top(plan.options.top or "")[0]


def _require_score(sources: Sequence[SourceDataset], options: ExportOptions, shape: Shape) -> None:
    require_field("--top", read_top(options.top or "")[0], sources, as_number=True)


def _keys(numbers: np.ndarray, first: int) -> np.ndarray:
    keys = (-numbers).astype(np.complex128)
    keys.imag = np.arange(first, first + len(numbers), dtype=np.uint64) * _SPREADER % _EXACT_FLOATS
    return keys


def _ranked_keys(plan: ExportPlan, number: int) -> Iterator[tuple[int, np.ndarray]]:
    """For each source in a piece of train, the keys of its documents that have a value and have passed --where."""
    numbers = _NUMBERS.load(plan, TRAIN, number)
    is_ranked = np.isfinite(numbers) & survivors(plan, _TOP, TRAIN, number)
    for source, rows, first in plan.piece(TRAIN, number).by_dataset():
        yield source, _keys(numbers[rows], first)[is_ranked[rows]]


def mark_piece(plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    piece = plan.piece(split, number)
    numbers = np.full(len(piece), np.nan)
    for place, values in values_by_shard(piece, plan.shape, _top(plan)):
        numbers[place][values.rows] = np.where(np.isfinite(values.numbers), values.numbers, np.inf)
    _NUMBERS.save(plan, numbers, split, number)
    if split == TRAIN:
        marks = {}
        for source, keys in _ranked_keys(plan, number):
            step = math.isqrt(len(keys)) or 1
            marks[source] = len(keys), step, np.sort(keys)[step - 1 :: step]
        _MARKS.save(plan, marks, split, number)
    tick(0)


def _train_tasks(plan: ExportPlan) -> list[Task]:
    return plan.tasks(TRAIN) if TRAIN in plan.pieces else []


def find_stretches(plan: ExportPlan, _: object) -> None:
    """Up to any mark lie all the keys that the marks so far stand for, and fewer than n more in each piece."""
    found, stretches = list(plan.load_each(_MARKS, _train_tasks(plan))), []
    for source in range(len(plan.sources)):
        counts, steps, marks = zip(
            (0, 1, np.zeros(0, complex)), *(each[source] for each in found if source in each), strict=True
        )
        kept, keys = math.ceil(read_top(plan.options.top or "")[1] * sum(counts)), np.concatenate(marks)
        order = np.argsort(keys)
        least = np.cumsum(np.repeat(steps, list(map(len, marks)))[order])
        most = least + sum(steps) - len(steps)
        edges = np.concatenate([[-np.inf], keys[order], [np.inf]])
        # It takes in the first key that is not kept too, which shows whether there is a tie.
        places = [np.searchsorted(most, kept), np.searchsorted(least, kept + 1) + 1]
        stretches.append(_Stretch(sum(counts), kept, edges[places]))
    _STRETCHES.save(plan, stretches)


def list_stretches(plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    stretches, found = _STRETCHES.load(plan), {}
    for source, keys in _ranked_keys(plan, number):
        after, upto = stretches[source].edges
        found[source] = int(np.count_nonzero(keys <= after)), keys[(keys > after) & (keys <= upto)]
    _INSIDE.save(plan, found, split, number)
    tick(0)


def find_cuts(plan: ExportPlan, _: object) -> None:
    found, cuts = list(plan.load_each(_INSIDE, _train_tasks(plan))), []
    for source, (ranked, kept, _) in enumerate(_STRETCHES.load(plan)):
        if not ranked:
            cuts.append(_Cut(0, 0))
            continue
        before, inside = zip(*(each[source] for each in found if source in each), strict=True)
        last, *following = np.sort(np.concatenate(inside))[kept - sum(before) - 1 :][:2].tolist()
        cuts.append(_Cut(ranked, kept, 0.0 - last.real, last.imag, any(each.real == last.real for each in following)))
    _CUTS.save(plan, cuts)


def _is_in_top(plan: ExportPlan, split: str, number: int) -> np.ndarray:
    """A held-out split is cut at the threshold of its source's train, so that it stays like that."""
    numbers, cuts = _NUMBERS.load(plan, split, number), _CUTS.load(plan)
    is_kept = np.isfinite(numbers)
    for source, rows, first in plan.piece(split, number).by_dataset():
        cut, known = cuts[source], np.nan_to_num(numbers[rows])
        if cut.threshold is None:
            is_kept[rows] = False
        else:
            is_kept[rows] &= _keys(known, first) <= complex(-cut.threshold, cut.last_tie if split == TRAIN else np.inf)
    return is_kept


def _reasons(plan: ExportPlan, split: str, number: int, rows: np.ndarray) -> pa.Array:
    numbers = _NUMBERS.load(plan, split, number)[rows]
    reasons = [f"{_TOP}:{_top(plan)}{ending}" for ending in ("", ":missing", ":not_a_number")]
    return pa.array(reasons).take(np.isnan(numbers) + 2 * np.isinf(numbers))


def _evidence(plan: ExportPlan, split: str, number: int, rows: np.ndarray) -> pa.Array:
    numbers = _NUMBERS.load(plan, split, number)[rows]
    return _has(_top(plan), pa.array(numbers, mask=~np.isfinite(numbers)))


def _findings(plan: ExportPlan) -> dict[str, Any]:
    shown = ("threshold", "ranked", "kept", "cuts_ties")
    return {"sources": [{_TOP: {name: getattr(cut, name) for name in shown}} for cut in _CUTS.load(plan)]}


def _summary(export: Mapping[str, Any], shown: Callable[[str], str]) -> Iterator[tuple[str, str]]:
    for source in export["sources"] if export["options"].get(_TOP) else ():
        field, cut = read_top(export["options"][_TOP])[0], source[_TOP]
        if cut["threshold"] is None:
            yield _TOP, f"{shown(source['path'])}: no document of train has a value for {field}"
            continue
        # In full, since a rounded number would cut elsewhere.
        threshold = repr(cut["threshold"]).removesuffix(".0")
        condition = shlex.quote(f"field={shlex.quote(field)} min={threshold}")
        ties = ", but keeps all its ties" if cut["cuts_ties"] else ""
        yield (
            _TOP,
            f"{shown(source['path'])}: {cut['kept']:,} of {cut['ranked']:,} in train, by {field} at a threshold of "
            f"{threshold}; --where {condition} freezes it{ties}",
        )


TOP = Selector(
    _TOP,
    lambda options: bool(options.top),
    _is_in_top,
    stages=[Stage("MarkScores", mark_piece, find_stretches), Stage("FindTop", list_stretches, find_cuts, _train_tasks)],
    evidence=_evidence,
    reasons=_reasons,
    prepare=_require_score,
    findings=_findings,
    summary=_summary,
    sees_survivors=True,
    why_no_append="new documents would move the threshold of --top, which --where with its number would hold still",
)
