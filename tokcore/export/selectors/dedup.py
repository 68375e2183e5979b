"""Drops from train what a held-out split has too. --dedup also drops what repeats an earlier document of its split."""

from collections.abc import Sequence
from functools import partial

from tokcore.core.columns import TRAINED
from tokcore.export.options import ExportOptions
from tokcore.export.selectors.digests import HELD_OUT_REASON, STAGES, all_but_repeats, kept_twins
from tokcore.export.selectors.selector import Selector
from tokcore.export.sources import Shape, SourceDataset


def _split_by_prompt(sources: Sequence[SourceDataset], options: ExportOptions, shape: Shape) -> list[int]:
    """The sources whose held-out prompts the others must not train on. --split-by groups by something else."""
    if sum(each.has(TRAINED) for each in sources) < 2:
        return []
    return [n for n, each in enumerate(sources) if each.has(TRAINED) and not each.manifest.options.get("split_by")]


# Even one source can leak, since truncation, a step or the tokenizer can make two texts equal.
HELD_OUT = Selector(
    HELD_OUT_REASON,
    lambda options: True,
    partial(all_but_repeats, of_held_out=True),
    STAGES,
    kept_twins,
    prepare=_split_by_prompt,
    needs_held_out=True,
)
DUPLICATE = Selector(
    "duplicate", lambda options: options.dedup, partial(all_but_repeats, of_held_out=False), STAGES, kept_twins
)
