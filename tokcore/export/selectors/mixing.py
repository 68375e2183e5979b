"""--weights and the options that go with it: takes from each split each part's share of the mix.

A part is a source, or with --weights-by a value of a field. It gives whole epochs, and then the documents with the
lowest random keys that fit in what is left. One stage adds up the documents by ranges of keys, and the next looks
closely at the one range in which the part's share ends. If the shares are then off, `balance` chooses again.

A held-out split has train's shares, and is as large as those allow without repeating a document.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tokcore.core.errors import UsageError, plural, short
from tokcore.core.ragged import offsets_of
from tokcore.core.stage import Scratch, Stage
from tokcore.dataset.pages import size_of
from tokcore.export.documents import COPY_SHIFT, read_piece
from tokcore.export.keys import keys_in_order, random_keys, salt_of
from tokcore.export.line_cuts import lengths_left
from tokcore.export.options import ExportOptions
from tokcore.export.plan import ExportPlan
from tokcore.export.selectors.balance import TOLERANCE, Choice, Part, balanced, miss_of
from tokcore.export.selectors.cuts import require_field, values_by_shard
from tokcore.export.selectors.selector import Selector, epochs_of, prepared
from tokcore.export.shape import Shape
from tokcore.export.sources import SourceDataset
from tokcore.export.task import Task
from tokcore.run.splits import TRAIN

REASON = "not_sampled"
_RANGE_BITS = 12
_KEY_SHIFT = 64 - _RANGE_BITS
_LOTS = 128  # `balance` gets this many documents on each side of a share's end, and as many runs of the others.
_LEAST_OF_BUDGET = 0.9  # A mix that falls further short of a user's budget is not the one that was asked for.
_LEAST_OF_HELD_OUT = 0.5  # To give up more of a held-out split would cost more in noise than it gains in balance.
_HELD_OUT_TOLERANCE = 0.05  # Wider than train's, since a held-out split may have only a few documents.


class _Quota(NamedTuple):
    share: float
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


def unit_of(options: ExportOptions, has_tokens: bool) -> str:
    """As a noun in the singular."""
    usual = "tokens" if has_tokens else "bytes"
    return (options.weights_unit or usual).replace("-", " ").removesuffix("s")


def _unit(options: ExportOptions, shape: Shape) -> str:
    return unit_of(options, bool(shape.schema.sequences))


def _names(options: ExportOptions, roots: Sequence[str]) -> list[str]:
    if isinstance(options.weights, dict):
        return [f"{options.weights_by}={value}" for value in options.weights]
    return list(map(short, roots))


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
    names = _names(options, [each.folder.root for each in sources])
    if not any(available):
        _budget([0] * len(names), options, names, unit)
    elif not (options.cleans or options.weights_by or unit == "trained token"):
        _budget(available, options, names, unit)
    return [each.records for each in sizes]


def _weights(options: ExportOptions) -> list[Any]:
    return list(options.weights.values() if isinstance(options.weights, dict) else options.weights)


def shares_of(available: Sequence[int], options: ExportOptions) -> list[Fraction]:
    weights = [Fraction(str(each)) for each in _weights(options) or available]
    return [each / sum(weights) for each in weights]


def largest_mix(available: Sequence[int], options: ExportOptions) -> tuple[int, int]:
    """Its size, and the number of the part that limits it."""
    shares = shares_of(available, options)
    return min((int(available[n] * options.epochs / share), n) for n, share in enumerate(shares) if share)


def _budget(available: Sequence[int], options: ExportOptions, names: Sequence[str], unit: str) -> int:
    if not any(available) and not options.weights_by:
        raise UsageError(f"The datasets have no {unit}s left in train, so there is nothing to mix. Check the options.")
    shares, epochs = shares_of(available, options), options.epochs
    largest, tightest = largest_mix(available, options)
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


def _parts_of(task: Task) -> np.ndarray:
    """A document whose value has no weight was dropped with the cuts, so its part does not matter."""
    parts = np.zeros(task.size, np.int32)
    if field := task.options.weights_by:
        for rows, values in values_by_shard(task, field):
            parts[rows][values.rows] = values.places_among(list(map(str, task.options.weights)))
    else:
        for source, rows, _ in task.piece.by_dataset():
            parts[rows] = source
    return parts


def has_weight(task: Task) -> np.ndarray:
    """For each document of a piece, whether the mix may take it, if there is one."""
    if task.split != TRAIN or not task.options.weights:
        return np.ones(task.size, bool)
    return np.isin(_parts_of(task), np.flatnonzero(_weights(task.options)))


def _amounts_of(task: Task) -> np.ndarray:
    schema, unit = task.shape.schema, _unit(task.options, task.shape)
    if unit == "trained token":
        batches = read_piece(task.piece, task.shape, schema.trained_columns)
        return np.concatenate([schema.trained_in_each(documents) for documents in batches])
    return np.ones(task.size, np.int64) if unit == "record" else lengths_left(task)


def _keys(task: Task) -> np.ndarray:
    """Runs with different seeds are judged on the same held-out documents."""
    seed, found = (task.options.shuffle or 0) if task.split == TRAIN else task.split, []
    for source, rows, first in task.piece.by_dataset():
        found.append(random_keys(np.arange(first, first + rows.stop - rows.start), salt_of(seed, "sample", source)))
    return np.concatenate(found)


def weigh_piece(task: Task, survivors: np.ndarray) -> None:
    """Adds up each part's amounts by ranges of keys."""
    parts, amounts = _parts_of(task), _amounts_of(task) * survivors
    places = (parts.astype(np.int64) << _RANGE_BITS) + (_keys(task) >> _KEY_SHIFT).view(np.int64)
    places, which = np.unique(places[amounts > 0], return_inverse=True)
    task.save(_DOCUMENTS, (parts, amounts.astype(np.min_scalar_type(amounts.max()))))
    task.save(_WEIGHTS, (places, np.bincount(which, amounts[amounts > 0]).astype(np.int64)))


def set_quotas(plan: ExportPlan, _: object) -> None:
    options, names = plan.options, _names(plan.options, plan.sources)
    totals = {split: np.zeros((len(names), 1 << _RANGE_BITS), np.int64) for split in plan.pieces}
    for (split, _number), (places, amounts) in zip(plan.tasks(), plan.load_each(_WEIGHTS, plan.tasks()), strict=True):
        totals[split].reshape(-1)[places] += amounts
    in_train = totals[TRAIN].sum(axis=1).tolist()
    of_train = _budget(in_train, options, names, _unit(options, plan.shape)), shares_of(in_train, options)
    for split, by_part in totals.items():
        available, quotas = by_part.sum(axis=1).tolist(), []
        followed = [Fraction(0)] * len(names) if options.whole_held_out else of_train[1]
        budget, shares = of_train if split == TRAIN else _held_out_mix(available, followed)
        for by_range, share, whole in zip(by_part, shares, available, strict=True):
            amount = int(budget * share)
            last = np.searchsorted(np.cumsum(by_range), amount % (whole or 1), side="right")
            quotas.append(_Quota(float(share), amount, int(last)))
        _TOTALS.save(plan, by_part, split)
        _QUOTAS.save(plan, quotas, split)


def _held_out_mix(available: Sequence[int], in_train: Sequence[Fraction]) -> tuple[Fraction, list[Fraction]]:
    """The size and the shares, among the parts that have the split. If none of those has a weight, it stays whole."""
    weights = [share if whole else Fraction(0) for share, whole in zip(in_train, available, strict=True)]
    weights = weights if any(weights) else list(map(Fraction, available))
    shares = [each / (sum(weights) or 1) for each in weights]
    sizes = (whole / share for whole, share in zip(available, shares, strict=True) if share)
    return min(sizes, default=Fraction(0)), shares


def list_last_range(task: Task) -> None:
    """Lists the documents in the range where their part's share ends."""
    (parts, amounts), keys = task.load(_DOCUMENTS), _keys(task)
    lasts = np.array([quota.last_range for quota in _QUOTAS.load(task.plan, task.split)], np.uint64)
    inside = (amounts > 0) & (keys >> _KEY_SHIFT == lasts[parts])
    task.save(_LAST_RANGES, np.array([each[inside].astype(np.uint64) for each in (parts, keys, amounts)]))


def set_draws(plan: ExportPlan, _: object) -> None:
    figures = {split: _draw(plan, split) for split in plan.pieces}
    mix = {"unit": _unit(plan.options, plan.shape), "parts": figures.pop(TRAIN)}
    wanted = [each.share for each in _QUOTAS.load(plan, TRAIN)]
    if plan.options.weights and not plan.options.whole_held_out:
        for split, parts in figures.items():
            _require_shares(plan, split, [part["share"] for part in parts], wanted)
    _FINDINGS.save(plan, {"wanted_shares": wanted, "mix": mix | ({"held_out": figures} if figures else {})})


def _require_shares(plan: ExportPlan, split: str, shares: Sequence[float], wanted: Sequence[float]) -> None:
    gaps = np.subtract(wanted, shares)
    if any(shares) and np.abs(gaps).max() > _HELD_OUT_TOLERANCE:
        worst = int(gaps.argmax())
        raise UsageError(
            f"{_names(plan.options, plan.sources)[worst]} would be {shares[worst]:.1%} of {split} and "
            f"{wanted[worst]:.1%} of train, since too few documents are held out to meet the weights. A loss on "
            f"{split} would not mean what the training loss means, so nothing was published. Hold out more of every "
            f"source with --split {split}=SHARE, or give --whole-held-out to keep held-out splits as they are."
        )


def _draw(plan: ExportPlan, split: str) -> list[dict[str, Any]]:
    """Finds for each part the first key whose document no longer fits in its share. Gives the manifest's figures."""
    options, totals, quotas = plan.options, _TOTALS.load(plan, split), _QUOTAS.load(plan, split)
    listed = np.concatenate(list(plan.load_each(_LAST_RANGES, plan.tasks(split))), axis=1)
    draws, amounts, parts, starts = [], [], [], []
    for number, (quota, whole) in enumerate(zip(quotas, totals.sum(axis=1).tolist(), strict=True)):
        keys, sizes = _in_order(totals[number], quota.last_range, *listed[1:, listed[0] == number])
        epochs, rest = divmod(quota.amount, whole or 1)
        fitting = int(np.searchsorted(np.cumsum(sizes), rest, side="right"))
        cutoff, taken = int(keys[fitting]) if rest else 0, int(sizes[:fitting].sum())
        # A held-out split has no budget to keep within, so it takes the nearest amount, and something of each part.
        if split != TRAIN and quota.share and not epochs and (not taken or 2 * (rest - taken) > sizes[fitting]):
            cutoff, taken = int(keys[fitting]) + 1, taken + int(sizes[fitting])
        draws.append(_Draw(epochs, [0, cutoff], cutoff / 2**64))
        amounts.append(epochs * whole + taken)
        firsts = _first_of_each_lot(len(keys), fitting)
        starts.append(keys[firsts])
        most = int(whole * (options.epochs if split == TRAIN else 1)) if quota.share else 0
        least = int(bool(quota.share and options.weights))
        parts.append(Part(quota.share, np.add.reduceat(sizes, firsts), most, least))
    if miss_of(parts, np.array(amounts)).max() > TOLERANCE and (choices := _better(plan, split, parts, amounts)):
        draws, amounts = list(map(_draw_of, parts, starts, choices)), [each.amount for each in choices]
    _DRAWS.save(plan, draws, split)
    return [
        {
            **({"value": value} if options.weights_by else {}),
            "amount": amount,
            "share": round(amount / max(sum(amounts), 1), 6),
            "epochs": round(amount / max(int(part.lots.sum()), 1), 6),
        }
        for value, part, amount in zip(options.weights or parts, parts, amounts, strict=True)
    ]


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


def _better(plan: ExportPlan, split: str, parts: Sequence[Part], plain: Sequence[int]) -> list[Choice] | None:
    """`plain` has the amounts that missed the shares. A held-out split may be too small for any better choice."""
    if split != TRAIN:
        return balanced(parts, max(int(_LEAST_OF_HELD_OUT * sum(plain)), 1), sum(plain))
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
    return choices


def _draw_of(part: Part, starts: np.ndarray, choice: Choice) -> _Draw:
    """`starts` has the first key of each lot."""
    edges = starts[np.diff(choice.is_taken, prepend=False)].tolist()
    return _Draw(choice.epochs, edges, choice.amount / max(int(part.lots.sum()), 1) - choice.epochs)


def _copies(plan: ExportPlan, split: str, number: int) -> np.ndarray:
    task = Task(plan, split, number)
    (parts, _), keys, draws = task.load(_DOCUMENTS), _keys(task), _DRAWS.load(plan, split)
    copies = np.zeros(len(parts), np.uint32)
    for part in np.unique(parts).tolist():
        rows, (epochs, edges, _) = parts == part, draws[part]
        copies[rows] = epochs + np.searchsorted(np.array(edges, np.uint64), keys[rows], side="right") % 2
    return copies


class EpochOrder:
    """Gives keys to the copies of a piece of train, so that none comes again before all of its part have come once."""

    def __init__(self, task: Task) -> None:
        self._first, (self._parts, _) = task.piece.first, task.load(_DOCUMENTS)
        draws, records = _DRAWS.load(task.plan, TRAIN), np.array(prepared(task.plan, REASON, list[int]))
        self._whole, self._more = np.array([each.epochs for each in draws]), np.array([each.more for each in draws])
        # Each part's documents lie among so many records, from such a number on. A field's value can be anywhere.
        self._records, self._firsts = records, offsets_of(records)
        if task.options.weights_by:
            self._records, self._firsts = np.full(len(draws), records.sum()), np.zeros(len(draws), np.int64)

    def shuffled(self, numbers: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Squeezes random keys into their epoch's stretch of the output. Every part still spreads over all of it."""
        epochs, documents = np.divmod(numbers, 1 << COPY_SHIFT)
        parts = self._parts[documents - self._first]
        whole, more = self._whole[parts], self._more[parts]
        places = (epochs + keys / 2.0**64 * np.where(epochs < whole, 1, more)) / (whole + more)
        return (np.minimum(places, np.nextafter(1, 0)) * 2.0**64).astype(np.uint64)

    def in_order(self, numbers: np.ndarray) -> np.ndarray:
        """One part after the other, each an epoch at a time."""
        epochs, documents = np.divmod(numbers, 1 << COPY_SHIFT)
        parts = self._parts[documents - self._first]
        starts = offsets_of(self._records * (self._whole + (self._more > 0)))
        places = starts[parts] + epochs * self._records[parts] + documents - self._firsts[parts]
        return keys_in_order(places, int(starts[-1]))


# What the summary says.


def _summary(export: Mapping[str, Any], shown: Callable[[str], str]) -> Iterator[tuple[str, str]]:
    """Of a mix of sources by their tokens, the lines on the sources say all about train."""
    if not (mix := export.get("mix")):
        return
    names = [shown(each["path"]) for each in export["sources"]]
    if field := export["options"].get("weights_by"):
        names = [f"{field}={part['value']}" for part in mix["parts"]]
    if field or export["options"].get("weights_unit"):
        for name, part in zip(names, mix["parts"], strict=True):
            amount = plural(part["amount"], mix["unit"])
            yield "mix", f"{name}: {amount}, {part['share']:.1%} of those in train, {epochs_of(part)}"
    for split, parts in mix.get("held_out", {}).items() if names[1:] else ():
        shares = ", ".join(f"{name} {part['share']:.1%}" for name, part in zip(names, parts, strict=True))
        yield "held out", f"{split} has {plural(sum(part['amount'] for part in parts), mix['unit'])}: {shares}"


SELECTOR = Selector(
    REASON,
    lambda options: options.mixes,
    _copies,
    stages=[Stage("Weigh", weigh_piece, set_quotas), Stage("ListLastRange", list_last_range, set_draws)],
    prepare=_prepare,
    findings=_FINDINGS.load,
    summary=_summary,
    samples=True,
    why_no_append="a mix draws its shares from whole sources, so new documents would change the draw",
)
