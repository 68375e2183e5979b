"""--weights and the options that go with it: takes from train each part's share of the mix.

A part is a source, or with --weights-by a value of a field. It gives whole epochs, and then the documents with the
lowest random keys that fit in what is left. One stage adds up the documents by ranges of keys, and the next looks
closely at the one range in which the part's share ends. If the shares are then off, `balance` chooses again.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tokcore.core.errors import UsageError, plural
from tokcore.core.ragged import offsets_of
from tokcore.core.stage import Scratch, Stage, Tick
from tokcore.dataset.pages import size_of
from tokcore.export.documents import read_piece
from tokcore.export.epochs import EpochOrder, Passes, random_keys, salt_of
from tokcore.export.field_values import require_field, values_by_shard
from tokcore.export.line_cuts import lengths_left
from tokcore.export.options import ExportOptions
from tokcore.export.plan import ExportPlan, Task
from tokcore.export.selectors.balance import TOLERANCE, Part, balanced, miss_of
from tokcore.export.selectors.selector import Selector, epochs_of, prepared, survivors
from tokcore.export.sources import Shape, SourceDataset
from tokcore.run.splits import TRAIN

REASON = "not_sampled"
_RANGE_BITS = 12
_KEY_SHIFT = 64 - _RANGE_BITS
_LOTS = 128  # `balance` gets this many documents on each side of a share's end, and as many runs of the others.
_LEAST_OF_BUDGET = 0.9  # A mix that falls further short of a user's budget is not the one that was asked for.


class _Quota(NamedTuple):
    amount: int
    last_range: int  # The range of keys in which the part's share ends.


class _Draw(NamedTuple):
    """What a part gives."""

    epochs: int  # Whole ones.
    edges: list[int]  # One more takes the keys from the first edge to the second, from the third to the fourth, ...
    more: float  # That one's share of an epoch.


# The part and the amount of each of a piece's documents. A dropped one has no amount.
_DOCUMENTS = Scratch("weighed", tuple[np.ndarray, np.ndarray])
_WEIGHTS = Scratch("weights", tuple[np.ndarray, np.ndarray])  # A piece's places in `_TOTALS`, and its amount in each.
_TOTALS = Scratch("weights-in-all", np.ndarray)  # By part and range of keys.
_QUOTAS = Scratch("quotas", list[_Quota])
_LAST_RANGES = Scratch("last-range", np.ndarray)  # The part, the key and the amount of each document there.
_DRAWS = Scratch("draws", list[_Draw])
_FINDINGS = Scratch("mix", dict[str, Any])


def _unit(options: ExportOptions, shape: Shape) -> str:
    """As a noun in the singular."""
    usual = "tokens" if shape.schema.sequences else "bytes"
    return (options.weights_unit or usual).replace("-", " ").removesuffix("s")


def _names(options: ExportOptions, roots: Sequence[str]) -> list[str]:
    if isinstance(options.weights, dict):
        return [f"{options.weights_by}={value}" for value in options.weights]
    return [each.removeprefix(os.getcwd() + os.sep) for each in roots]


def _prepare(sources: Sequence[SourceDataset], options: ExportOptions, shape: Shape) -> list[int]:
    """Gives the records of each source's train."""
    unit, sizes = _unit(options, shape), [size_of(each.manifest.splits[TRAIN]) for each in sources]
    if unit != "record" and (unit == "byte") == bool(shape.schema.sequences):
        held = "tokens" if shape.schema.sequences else "text"
        raise UsageError(f"--weights-unit {options.weights_unit} does not fit datasets of {held}. Leave it out.")
    if unit == "trained token" and not shape.schema.trained_columns:
        raise UsageError("--weights-unit trained-tokens needs labels, and the datasets have none. Leave it out.")
    if options.weights_by:
        require_field("--weights-by", options.weights_by, sources, compared_with=list(options.weights))
    elif options.weights and len(options.weights) != len(sources):
        raise UsageError(
            f"--weights has {plural(len(options.weights), 'weight')} for {plural(len(sources), 'dataset')}. "
            "Give one for each, in their order."
        )
    # Where the manifests tell enough, a mix that cannot be met is refused before any work.
    available = [each.records if unit == "record" else each.tokens for each in sizes]
    if not (options.cleans or options.weights_by or unit == "trained token") or not any(available):
        _budget(available, options, _names(options, [each.folder.root for each in sources]), unit)
    return [each.records for each in sizes]


def _shares(available: Sequence[int], options: ExportOptions) -> list[Fraction]:
    given = options.weights.values() if isinstance(options.weights, dict) else options.weights
    weights = [Fraction(str(each)) for each in given or available]
    return [each / sum(weights) for each in weights]


def _budget(available: Sequence[int], options: ExportOptions, names: Sequence[str], unit: str) -> int:
    if not any(available) and not options.weights_by:
        raise UsageError(f"The datasets have no {unit}s left in train, so there is nothing to mix. Check the options.")
    shares, epochs = _shares(available, options), options.epochs
    largest, tightest = min((int(available[n] * epochs / share), n) for n, share in enumerate(shares) if share)
    budget = options.mix_size or largest
    if not 0 < budget <= largest:
        name, share, has = names[tightest], shares[tightest], available[tightest]
        if not has:
            cure = "Check how it is spelt, or leave it out" if options.weights_by else "Give it the weight 0"
            raise UsageError(f"The mix cannot be met: {name} has no {unit}s left in train. {cure}.")
        needed = -(-budget * share * 100 // has) / 100  # Rounded up to hundredths.
        after_drops = " after its drops" if options.cleans else ""
        allowed = "1 epoch" if epochs == 1 else f"{float(epochs):g} epochs"
        raise UsageError(
            f"A mix of {plural(budget, unit)} cannot be met: it needs {int(budget * share):,} from {name}, which has "
            f"{has:,}{after_drops} and may be used for {allowed}. The largest budget that can be met is "
            f"{options.budget_flag} {largest}. For this one, give --max-epochs {needed:g} or other weights."
        )
    return budget


def _parts_of(plan: ExportPlan, number: int) -> np.ndarray:
    """A document whose value has no weight was dropped with the cuts, so its part does not matter."""
    piece, options = plan.piece(TRAIN, number), plan.options
    parts = np.zeros(len(piece), np.int32)
    if options.weights_by:
        for rows, values in values_by_shard(piece, plan.shape, options.weights_by):
            parts[rows][values.rows] = values.places_among(list(map(str, options.weights)))
    else:
        for source, rows, _ in piece.by_dataset():
            parts[rows] = source
    return parts


def has_weight(plan: ExportPlan, split: str, number: int) -> np.ndarray:
    """For each document of a piece, whether the mix may take it, if there is one."""
    given = plan.options.weights
    if split != TRAIN or not given:
        return np.ones(plan.sizes[split][number], bool)
    weights = list(given.values() if isinstance(given, dict) else given)
    return np.isin(_parts_of(plan, number), np.flatnonzero(weights))


def _amounts_of(plan: ExportPlan, number: int) -> np.ndarray:
    piece, schema, unit = plan.piece(TRAIN, number), plan.shape.schema, _unit(plan.options, plan.shape)
    if unit == "trained token":
        batches = read_piece(piece, plan.shape, schema.trained_columns)
        return np.concatenate([schema.trained_in_each(documents) for documents in batches])
    return np.ones(len(piece), np.int64) if unit == "record" else lengths_left(plan, TRAIN, number)


def _keys(plan: ExportPlan, number: int) -> np.ndarray:
    seed, found = plan.options.shuffle or 0, []
    for source, rows, first in plan.piece(TRAIN, number).by_dataset():
        found.append(random_keys(np.arange(first, first + rows.stop - rows.start), salt_of(seed, "sample", source)))
    return np.concatenate(found)


def _train_tasks(plan: ExportPlan) -> list[Task]:
    return plan.tasks(TRAIN)


def weigh_piece(plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    """Adds up each part's amounts by ranges of keys."""
    parts = _parts_of(plan, number)
    amounts = _amounts_of(plan, number) * survivors(plan, REASON, TRAIN, number)
    places = (parts.astype(np.int64) << _RANGE_BITS) + (_keys(plan, number) >> _KEY_SHIFT).view(np.int64)
    places, which = np.unique(places[amounts > 0], return_inverse=True)
    _DOCUMENTS.save(plan, (parts, amounts.astype(np.min_scalar_type(amounts.max()))), split, number)
    _WEIGHTS.save(plan, (places, np.bincount(which, amounts[amounts > 0]).astype(np.int64)), split, number)
    tick(0)


def set_quotas(plan: ExportPlan, _: object) -> None:
    options, names = plan.options, _names(plan.options, plan.sources)
    totals = np.zeros((len(names), 1 << _RANGE_BITS), np.int64)
    for places, amounts in plan.load_each(_WEIGHTS, _train_tasks(plan)):
        totals.reshape(-1)[places] += amounts
    available, quotas = totals.sum(axis=1).tolist(), []
    budget = _budget(available, options, names, _unit(options, plan.shape))
    for by_range, share, whole in zip(totals, _shares(available, options), available, strict=True):
        amount = int(budget * share)
        quotas.append(_Quota(amount, int(np.searchsorted(np.cumsum(by_range), amount % (whole or 1), side="right"))))
    _TOTALS.save(plan, totals)
    _QUOTAS.save(plan, quotas)


def list_last_range(plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    """Lists the documents in the range where their part's share ends."""
    (parts, amounts), keys = _DOCUMENTS.load(plan, split, number), _keys(plan, number)
    lasts = np.array([quota.last_range for quota in _QUOTAS.load(plan)], np.uint64)
    inside = (amounts > 0) & (keys >> _KEY_SHIFT == lasts[parts])
    _LAST_RANGES.save(
        plan, np.array([each[inside].astype(np.uint64) for each in (parts, keys, amounts)]), split, number
    )
    tick(0)


def set_draws(plan: ExportPlan, _: object) -> None:
    """Finds for each part the first key whose document no longer fits in its share."""
    options, totals, quotas = plan.options, _TOTALS.load(plan), _QUOTAS.load(plan)
    listed = np.concatenate(list(plan.load_each(_LAST_RANGES, _train_tasks(plan))), axis=1)
    available = totals.sum(axis=1).tolist()
    draws, amounts, parts, starts = [], [], [], []
    for number, (quota, share, whole) in enumerate(zip(quotas, _shares(available, options), available, strict=True)):
        keys, sizes = _in_order(totals[number], quota.last_range, *listed[1:, listed[0] == number])
        epochs, rest = divmod(quota.amount, whole or 1)
        fitting = int(np.searchsorted(np.cumsum(sizes), rest, side="right"))
        cutoff = int(keys[fitting]) if rest else 0
        draws.append(_Draw(epochs, [0, cutoff], cutoff / 2**64))
        amounts.append(epochs * whole + int(sizes[:fitting].sum()))
        firsts = _first_of_each_lot(len(keys), fitting)
        starts.append(keys[firsts])
        limits = int(whole * options.epochs) if share else 0, int(bool(share and options.weights))
        parts.append(Part(float(share), np.add.reduceat(sizes, firsts), *limits))
    if miss_of(parts, np.array(amounts)).max() > TOLERANCE:
        draws, amounts = _balanced(plan, parts, starts, amounts)
    _DRAWS.save(plan, draws)
    _FINDINGS.save(plan, _figures(plan, parts, amounts))


def _in_order(by_range: np.ndarray, last: int, keys: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first key and the amount of each document in the last range, and of each other range that has any."""
    others = np.setdiff1d(np.flatnonzero(by_range), last)
    keys = np.concatenate([keys, others.astype(np.uint64) << _KEY_SHIFT])
    order = np.argsort(keys)
    return keys[order], np.concatenate([sizes.astype(np.int64), by_range[others]])[order]


def _first_of_each_lot(count: int, end: int) -> np.ndarray:
    runs = [np.linspace(start, stop, _LOTS, dtype=np.int64) for start, stop in ((0, end), (end, count))]
    firsts = np.unique(np.concatenate([*runs, np.arange(end - _LOTS, end + _LOTS)]))
    return firsts[(firsts >= 0) & (firsts < count)]


def _balanced(
    plan: ExportPlan, parts: Sequence[Part], starts: Sequence[np.ndarray], plain: Sequence[int]
) -> tuple[list[_Draw], list[int]]:
    """`starts` has the first key of each lot, and `plain` the amounts that missed the shares."""
    options, names, unit = plan.options, _names(plan.options, plan.sources), _unit(plan.options, plan.shape)
    budget = _budget([int(each.lots.sum()) for each in parts], options, names, unit)
    choices = balanced(parts, max(int(_LEAST_OF_BUDGET * budget), 1) if options.mix_size else 1, budget)
    if choices is None:
        worst = int(np.argmax(np.array([each.share for each in parts]) * budget - plain))
        worst = next((number for number, each in enumerate(parts) if plain[number] < each.least), worst)
        larger = f"a larger {options.budget_flag}" if options.mix_size else "more documents"
        shorter = "" if unit == "record" else ", or use shorter documents"
        raise UsageError(
            f"The mix cannot be met with whole documents: {names[worst]} would have "
            f"{plain[worst] / max(sum(plain), 1):.1%} of the {unit}s, not {parts[worst].share:.1%}, since too few of "
            f"its documents fit in its share of {plural(int(budget * parts[worst].share), unit)}. Nothing was "
            f"published. Give {larger}, more --max-epochs or other weights{shorter}."
        )
    draws = []
    for part, keys, (epochs, is_taken, amount) in zip(parts, starts, choices, strict=True):
        edges = keys[np.diff(is_taken, prepend=False)].tolist()
        draws.append(_Draw(epochs, edges, amount / max(int(part.lots.sum()), 1) - epochs))
    return draws, [each.amount for each in choices]


def _copies(plan: ExportPlan, split: str, number: int) -> np.ndarray:
    if split != TRAIN:
        return np.ones(plan.sizes[split][number], np.uint32)
    (parts, _), keys, draws = _DOCUMENTS.load(plan, split, number), _keys(plan, number), _DRAWS.load(plan)
    copies = np.zeros(len(parts), np.uint32)
    for part in np.unique(parts).tolist():
        rows, (epochs, edges, _) = parts == part, draws[part]
        copies[rows] = epochs + np.searchsorted(np.array(edges, np.uint64), keys[rows], side="right") % 2
    return copies


def _epoch_order(plan: ExportPlan, number: int) -> EpochOrder:
    records, passes = prepared(plan, REASON, list[int]), []
    for part, draw in enumerate(_DRAWS.load(plan)):
        among = (
            (0, sum(records)) if plan.options.weights_by else (int(offsets_of(np.array(records))[part]), records[part])
        )
        passes.append(Passes(*among, draw.epochs, draw.more))
    return EpochOrder(passes, plan.piece(TRAIN, number).first, _DOCUMENTS.load(plan, TRAIN, number)[0])


# What the manifest and the summary say.


def _figures(plan: ExportPlan, parts: Sequence[Part], amounts: Sequence[int]) -> dict[str, Any]:
    options = plan.options
    figures = [
        {
            **({"value": value} if options.weights_by else {}),
            "amount": amount,
            "share": round(amount / max(sum(amounts), 1), 6),
            "epochs": round(amount / max(int(part.lots.sum()), 1), 6),
        }
        for value, part, amount in zip(options.weights or parts, parts, amounts, strict=True)
    ]
    return {
        "wanted_shares": [each.share for each in parts],
        "mix": {"unit": _unit(options, plan.shape), "parts": figures},
    }


def _summary(export: Mapping[str, Any], shown: Callable[[str], str]) -> Iterator[tuple[str, str]]:
    """Of a mix of sources by their tokens, the lines on the sources say all."""
    field = export["options"].get("weights_by")
    if field or export["options"].get("weights_unit"):
        for number, part in enumerate(export["mix"]["parts"]):
            name = f"{field}={part['value']}" if field else shown(export["sources"][number]["path"])
            amount = plural(part["amount"], export["mix"]["unit"])
            yield "mix", f"{name}: {amount}, {part['share']:.1%} of those in train, {epochs_of(part)}"


SELECTOR = Selector(
    REASON,
    lambda options: options.mixes,
    _copies,
    stages=[
        Stage("Weigh", weigh_piece, set_quotas, _train_tasks),
        Stage("ListLastRange", list_last_range, set_draws, _train_tasks),
    ],
    prepare=_prepare,
    findings=_FINDINGS.load,
    summary=_summary,
    sees_survivors=True,
    samples=True,
    why_no_append="a mix draws its shares from whole sources, so new documents would change the draw",
    epoch_order=_epoch_order,
)
