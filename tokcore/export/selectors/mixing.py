"""--weights, --tokens and --max-epochs: takes from each source's train split its share of the tokens.

A source gives whole epochs, and then the documents with the lowest random keys that fit in what is left. One stage adds
up the tokens by ranges of keys, and the next looks closely at the one range in which the source's share ends.
"""

import os
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tokcore.core.errors import UsageError, plural
from tokcore.core.stage import Scratch, Stage, Tick
from tokcore.dataset.pages import SplitSize, size_of
from tokcore.export.documents import lengths_of
from tokcore.export.epochs import Passes, random_keys, salt_of
from tokcore.export.options import ExportOptions
from tokcore.export.plan import ExportPlan, Task
from tokcore.export.selectors.selector import Selector, prepared, survivors
from tokcore.export.sources import Shape, SourceDataset
from tokcore.run.splits import TRAIN

REASON = "not_sampled"
_RANGE_BITS = 12
_KEY_SHIFT = 64 - _RANGE_BITS


class _Quota(NamedTuple):
    """How much a source gives."""

    epochs: int  # Whole ones.
    last_range: int  # The range of keys in which its share ends.
    room: int | None  # The tokens to take from that range. None if the whole epochs are all.


_WEIGHTS = Scratch("weights", dict[int, np.ndarray])  # By source, a piece's tokens in each range of keys.
_QUOTAS = Scratch("quotas", list[_Quota])
_SHARES = Scratch("shares", list[float])
_LAST_RANGES = Scratch("last-range", dict[int, np.ndarray])  # By source, the key and tokens of each document there.
_PASSES = Scratch("passes", list[Passes])


def _prepare(sources: Sequence[SourceDataset], options: ExportOptions, shape: Shape) -> list[SplitSize]:
    if options.weights and len(options.weights) != len(sources):
        raise UsageError(
            f"--weights has {plural(len(options.weights), 'weight')} for {plural(len(sources), 'dataset')}. "
            "Give one for each, in their order."
        )
    found = [size_of(each.manifest.splits[TRAIN]) for each in sources]
    # Where drops cannot change the answer, a mix that cannot be met is refused before any work.
    if not options.cleans or not any(each.tokens for each in found):
        _targets([each.tokens for each in found], options, [each.folder.root for each in sources])
    return found


def _shares(available: Sequence[int], options: ExportOptions) -> list[Fraction]:
    weights = [Fraction(str(each)) for each in options.weights or available]
    if not any(weights):
        raise UsageError("The datasets have no tokens left in train, so there is nothing to mix. Check the options.")
    return [each / sum(weights) for each in weights]


def _targets(available: Sequence[int], options: ExportOptions, roots: Sequence[str]) -> list[int]:
    """The tokens to take from each source."""
    shares, epochs = _shares(available, options), Fraction(str(options.max_epochs or 1))
    largest, tightest = min((int(available[n] * epochs / share), n) for n, share in enumerate(shares) if share)
    budget = int(options.tokens or largest)
    if not 0 < budget <= largest:
        name, share, has = roots[tightest].removeprefix(os.getcwd() + os.sep), shares[tightest], available[tightest]
        if not has:
            raise UsageError(f"The mix cannot be met: {name} has no tokens left in train. Give it the weight 0.")
        needed = -(-budget * share * 100 // has) / 100  # Rounded up to hundredths.
        after_drops = " after its drops" if options.cleans else ""
        allowed = "1 epoch" if epochs == 1 else f"{float(epochs):g} epochs"
        raise UsageError(
            f"A mix of {budget:,} tokens cannot be met: it needs {int(budget * share):,} from {name}, which has {has:,}"
            f"{after_drops} and may be used for {allowed}. "
            f"The largest budget that can be met is --tokens {largest}. For this one, give --max-epochs {needed:g} "
            "or other weights."
        )
    return [int(budget * share) for share in shares]


def _documents(plan: ExportPlan, number: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each source in a piece of train: its number, and its documents' keys and tokens. A dropped one has none."""
    piece = plan.piece(TRAIN, number)
    tokens = lengths_of(piece, plan.shape) * survivors(plan, REASON, TRAIN, number)
    for source, rows, first in piece.by_dataset():
        yield source, _keys(plan, source, first, rows), tokens[rows]


def _keys(plan: ExportPlan, source: int, first: int, rows: slice) -> np.ndarray:
    salt = salt_of(plan.options.shuffle or 0, "sample", source)
    return random_keys(np.arange(first, first + rows.stop - rows.start), salt)


def _train_tasks(plan: ExportPlan) -> list[Task]:
    return plan.tasks(TRAIN)


def weigh_piece(plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    """Adds up each source's tokens by ranges of keys."""
    by_range = {
        source: np.bincount((keys >> _KEY_SHIFT).view(np.int64), tokens, 1 << _RANGE_BITS).astype(np.int64)
        for source, keys, tokens in _documents(plan, number)
    }
    _WEIGHTS.save(plan, by_range, split, number)
    tick(0)


def set_quotas(plan: ExportPlan, _: object) -> None:
    totals = np.zeros((len(plan.sources), 1 << _RANGE_BITS), np.int64)
    for found in plan.load_each(_WEIGHTS, plan.tasks(TRAIN)):
        for source, by_range in found.items():
            totals[source] += by_range
    available, quotas = totals.sum(axis=1).tolist(), []
    for tokens, target, whole in zip(totals, _targets(available, plan.options, plan.sources), available, strict=True):
        epochs, rest = divmod(target, whole or 1)
        last = int(np.searchsorted(np.cumsum(tokens), rest, side="right")) if rest else 0
        quotas.append(_Quota(epochs, last, rest - int(tokens[:last].sum()) if rest else None))
    _QUOTAS.save(plan, quotas)
    _SHARES.save(plan, [float(each) for each in _shares(available, plan.options)])


def list_last_range(plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    """Lists the key and the tokens of each document in the range where its source's share ends."""
    quotas, found = _QUOTAS.load(plan), {}
    for source, keys, tokens in _documents(plan, number):
        inside = keys >> _KEY_SHIFT == quotas[source].last_range
        found[source] = np.column_stack([keys[inside], tokens[inside].astype(np.uint64)])
    _LAST_RANGES.save(plan, found, split, number)
    tick(0)


def set_cutoffs(plan: ExportPlan, _: object) -> None:
    """Finds for each source the first key whose document no longer fits in its share."""
    found = list(plan.load_each(_LAST_RANGES, plan.tasks(TRAIN)))
    passes = []
    for source, quota in enumerate(_QUOTAS.load(plan)):
        cutoff = 0
        if quota.room is not None:
            keys, tokens = np.concatenate([each[source] for each in found if source in each]).T
            order = np.argsort(keys)
            cutoff = int(keys[order][np.searchsorted(np.cumsum(tokens[order]), quota.room, side="right")])
        passes.append(Passes(prepared(plan, REASON, list[SplitSize])[source].records, quota.epochs, cutoff))
    _PASSES.save(plan, passes)


def _copies(plan: ExportPlan, split: str, number: int) -> np.ndarray:
    copies = np.ones(plan.sizes[split][number], np.uint32)
    if split == TRAIN:
        passes = _PASSES.load(plan)
        for source, rows, first in plan.piece(split, number).by_dataset():
            copies[rows] = passes[source].whole + (_keys(plan, source, first, rows) < np.uint64(passes[source].cutoff))
    return copies


def _findings(plan: ExportPlan) -> dict[str, Any]:
    return {"wanted_shares": _SHARES.load(plan)}


SELECTOR = Selector(
    REASON,
    lambda options: options.mixes,
    _copies,
    stages=[
        Stage("Weigh", weigh_piece, set_quotas, _train_tasks),
        Stage("ListLastRange", list_last_range, set_cutoffs, _train_tasks),
    ],
    prepare=_prepare,
    findings=_findings,
    sees_survivors=True,
    samples=True,
    why_no_append="a mix draws its shares from whole sources, so new documents would change the draw",
    passes=_PASSES.load,
)
