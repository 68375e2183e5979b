"""Stored fields as the selectors read them, and --where and --top, which cut documents by one.

--top finds each source's threshold exactly without holding all the values. In one stage each piece gives every n-th of
its values in order, which narrows the threshold down to a short stretch. In the next it gives all its values there.
"""

import contextlib
import math
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.columns import is_within
from tokcore.core.errors import UsageError, printable, suggestion
from tokcore.core.schema import Schema, stored_type, type_name
from tokcore.core.stage import Scratch, Stage
from tokcore.export.documents import read_piece
from tokcore.export.options import ExportOptions, read_top
from tokcore.export.plan import ExportPlan, Piece, TaskKey
from tokcore.export.selectors.selector import Selector
from tokcore.export.shape import Shape
from tokcore.export.sources import SourceDataset
from tokcore.export.standing import all_verdicts, verdicts_on
from tokcore.export.task import Task
from tokcore.run.splits import TRAIN
from tokcore.sources.fields import reach, type_inside
from tokcore.steps.options import Condition
from tokcore.steps.where import Values, faults_in, values_in

_WHERE, _WEIGHTS_BY, _TOP = "where", "weights_by", "top"
_EVIDENCE_CHARS = 80
# Multiples of this, an odd number near 2**53 over the golden ratio, never repeat below 2**53 and spread evenly.
_SPREADER, _EXACT_FLOATS = 5_566_755_282_872_655, 1 << 53


def _located(schema: Schema, name: str) -> tuple[str, list[str], pa.DataType] | None:
    """The stored field that a dotted name lies in, the keys from there on, and the type that they lead to."""
    field = max((each for each in schema.field_types if is_within(name, each)), key=len, default=None)
    if field is None:
        return None
    keys, kind = name.removeprefix(field).split(".")[1:], stored_type(schema.field_types[field])
    for key in keys:
        if (kind := type_inside(kind, key)) is None:
            return None
    return field, keys, kind


def require_field(
    flag: str,
    name: str,
    sources: Sequence[SourceDataset],
    *,
    as_number: bool = False,
    compared_with: Sequence[object] = (),
    may_be_list: bool = False,
) -> None:
    """Refuses a source that lacks the field, or has it with a type that the option `flag` cannot use."""
    for source in sources:
        types, root = source.schema.field_types, source.folder.root
        listed = ", ".join(f"{each} ({kind})" for each, kind in types.items())
        there = printable(f"Its fields are {listed}." if types else "It has no fields.")
        if not (found := _located(source.schema, name)):
            raise UsageError(
                f"{flag} needs the field {name!r}, which {root} does not have.{suggestion(name, types)} {there} "
                "To store one, give tokcore run --keep-field or a step that adds it."
            )
        field, keys, kind = found
        item = kind.value_type if may_be_list and pa.types.is_list(kind) else kind
        wanted: str | None
        if pa.types.is_nested(item) or isinstance(item, pa.JsonType):
            wanted = "a field with one value, such as a.b for b inside a"
        else:
            wanted = _lacking(item, values_in(reach(source.sample[field], keys)[0]), as_number, compared_with)
        if wanted:
            raise UsageError(f"{flag} needs {wanted}, but {name!r} is {type_name(kind)} in {root}. {there}")


def _lacking(kind: pa.DataType, sample: Values, as_number: bool, compared_with: Sequence[object]) -> str | None:
    """What the option needs and a field of this type cannot give. A CSV file's numbers are stored as strings."""
    if kind == pa.string():
        return "a number" if as_number and len(sample.rows) and np.isnan(sample.numbers).all() else None
    if kind == pa.bool_() and as_number:
        return "a number"
    for value in map(str, compared_with):
        is_truth = value.lower() in ("true", "false")
        is_number = not np.isnan(values_in(pa.array([value])).numbers).all()
        if not (is_truth if kind == pa.bool_() else is_number):
            return f"a field that can be {value!r}"
    return None


def values_by_shard(task: Task, name: str) -> Iterator[tuple[slice, Values]]:
    """The values of each run of the piece's rows, since sources can differ in the field's type. It reads no tokens."""
    plain = msgspec.structs.replace(task.shape, fittings=[])
    for span, rows in task.piece.by_span():
        found = _located(task.shape.source_schemas[span.dataset], name)
        assert found, "`require_field` has seen to that"
        field, keys, _ = found
        column = pa.concat_arrays([documents[field] for documents in read_piece(Piece(0, [span]), plain, [field])])
        yield rows, values_in(reach(column, keys)[0])


def was_asked_for(reason: str) -> bool:
    """Whether documents with this reason failed a cut, as opposed to having no value for it."""
    is_cut = reason.partition(":")[0] in (_WHERE, _WEIGHTS_BY, _TOP)
    return is_cut and not reason.endswith((":missing", ":not_a_number"))


def _has(field: str, values: pa.Array) -> pa.Array:
    shown = pc.utf8_slice_codeunits(values.cast(pa.string()), 0, _EVIDENCE_CHARS)
    return pc.binary_join_element_wise(f"has {field} ", shown, "")


# --where, and the values that --weights-by leaves out. Each document is judged alone, so there is no stage.

_FAILURES = Scratch("where-failures", pa.RecordBatch)


def _require_conditions(sources: Sequence[SourceDataset], options: ExportOptions, shape: Shape) -> None:
    for each in options.where:
        values = (*each.equals, *each.not_equals)
        require_field("--where", each.field, sources, as_number=each.has_bounds, compared_with=values, may_be_list=True)


def _conditions(options: ExportOptions) -> Iterator[tuple[str, Condition]]:
    yield from ((_WHERE, each) for each in options.where)
    if options.weights_by:
        yield _WEIGHTS_BY, Condition(field=options.weights_by, equals=tuple(options.weights))


def _failures(task: Task) -> pa.RecordBatch:
    """A document counts under the first condition that it fails. Later selectors ask again, and find them saved."""
    with contextlib.suppress(FileNotFoundError):
        return task.load(_FAILURES)
    passes, found = np.ones(task.size, bool), []
    for option, condition in _conditions(task.options):
        for place, values in values_by_shard(task, condition.field):
            for rule, fault in faults_in(condition, values).items():
                rows = np.flatnonzero(fault & passes[place])
                passes[place][rows] = False
                firsts = values.texts.take(pc.index_in(pa.array(rows), pa.array(values.rows)))
                found.append(verdicts_on(rows + place.start, f"{option}:{rule}", _has(condition.field, firsts)))
    verdicts = all_verdicts(found)
    task.save(_FAILURES, verdicts)
    return verdicts


WHERE = Selector(
    _WHERE,
    lambda options: bool(options.where or options.weights_by),
    drops=_failures,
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


# A piece's values, with NaN for none and infinity for one that is no number, and whether each is ranked.
_NUMBERS = Scratch("top-numbers", tuple[np.ndarray, np.ndarray])
_MARKS = Scratch("top-marks", dict[int, tuple[int, int, np.ndarray]])  # By source: its keys' count, n, and every n-th.
_STRETCHES = Scratch("top-stretches", list[_Stretch])
_INSIDE = Scratch("top-inside", dict[int, tuple[int, np.ndarray]])  # By source: the keys before it, and those in it.
_CUTS = Scratch("top-cuts", list[_Cut])


def _top(options: ExportOptions) -> tuple[str, Fraction]:
    return read_top(options.top or "")


def _require_score(sources: Sequence[SourceDataset], options: ExportOptions, shape: Shape) -> None:
    require_field("--top", _top(options)[0], sources, as_number=True)


def _keys(numbers: np.ndarray, first: int) -> np.ndarray:
    keys = (-numbers).astype(np.complex128)
    keys.imag = np.arange(first, first + len(numbers), dtype=np.uint64) * _SPREADER % _EXACT_FLOATS
    return keys


def _ranked_keys(task: Task, numbers: np.ndarray, is_ranked: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for source, rows, first in task.piece.by_dataset():
        yield source, _keys(numbers[rows], first)[is_ranked[rows]]


def mark_piece(task: Task, survivors: np.ndarray) -> None:
    numbers = np.full(task.size, np.nan)
    for place, values in values_by_shard(task, _top(task.options)[0]):
        numbers[place][values.rows] = np.where(np.isfinite(values.numbers), values.numbers, np.inf)
    is_ranked = np.isfinite(numbers) & survivors
    task.save(_NUMBERS, (numbers, is_ranked))
    if task.split == TRAIN:
        marks = {}
        for source, keys in _ranked_keys(task, numbers, is_ranked):
            step = math.isqrt(len(keys)) or 1
            marks[source] = len(keys), step, np.sort(keys)[step - 1 :: step]
        task.save(_MARKS, marks)


def _train_tasks(plan: ExportPlan) -> list[TaskKey]:
    return plan.tasks(TRAIN) if TRAIN in plan.pieces else []


def find_stretches(plan: ExportPlan, _: object) -> None:
    """Up to any mark lie all the keys that the marks so far stand for, and fewer than n more in each piece."""
    found, stretches = list(plan.load_each(_MARKS, _train_tasks(plan))), []
    for source in range(len(plan.sources)):
        own = [each[source] for each in found if source in each]
        counts, steps, marks = zip((0, 1, np.zeros(0, complex)), *own, strict=True)
        kept, keys = math.ceil(_top(plan.options)[1] * sum(counts)), np.concatenate(marks)
        order = np.argsort(keys)
        least = np.cumsum(np.repeat(steps, list(map(len, marks)))[order])
        most = least + sum(steps) - len(steps)
        edges = np.concatenate([[-np.inf], keys[order], [np.inf]])
        # It takes in the first key that is not kept too, which shows whether there is a tie.
        places = [np.searchsorted(most, kept), np.searchsorted(least, kept + 1) + 1]
        stretches.append(_Stretch(sum(counts), kept, edges[places]))
    _STRETCHES.save(plan, stretches)


def list_stretches(task: Task) -> None:
    stretches, found = _STRETCHES.load(task.plan), {}
    for source, keys in _ranked_keys(task, *task.load(_NUMBERS)):
        after, upto = stretches[source].edges
        found[source] = int(np.count_nonzero(keys <= after)), keys[(keys > after) & (keys <= upto)]
    task.save(_INSIDE, found)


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
    (numbers, _), cuts = _NUMBERS.load(plan, split, number), _CUTS.load(plan)
    is_kept = np.isfinite(numbers)
    for source, rows, first in plan.piece(split, number).by_dataset():
        cut, known = cuts[source], np.nan_to_num(numbers[rows])
        if cut.threshold is None:
            is_kept[rows] = False
        else:
            is_kept[rows] &= _keys(known, first) <= complex(-cut.threshold, cut.last_tie if split == TRAIN else np.inf)
    return is_kept


def _below_top(task: Task) -> pa.RecordBatch:
    rows = np.flatnonzero(~_is_in_top(task.plan, task.split, task.number))
    values, field = task.load(_NUMBERS)[0][rows], _top(task.options)[0]
    reasons = pa.array([f"{_TOP}:{field}{ending}" for ending in ("", ":missing", ":not_a_number")])
    evidence = _has(field, pa.array(values, mask=~np.isfinite(values)))
    return verdicts_on(rows, reasons.take(np.isnan(values) + 2 * np.isinf(values)), evidence)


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
    _below_top,
    stages=[Stage("MarkScores", mark_piece, find_stretches), Stage("FindTop", list_stretches, find_cuts, _train_tasks)],
    prepare=_require_score,
    findings=_findings,
    summary=_summary,
    why_no_append="new documents would move the threshold of --top, which --where with its number would hold still",
)
