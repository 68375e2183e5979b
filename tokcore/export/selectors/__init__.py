"""Selectors choose an export's documents. Each is a `Selector` in a module, and a line in the table here."""

from collections.abc import Collection

from tokcore.export.options import ExportOptions
from tokcore.export.selectors import cuts, decontamination, dedup, lengths, mixing, near_dedup, repeated_lines
from tokcore.export.selectors.selector import Selector, can_leak

# A document that several would drop counts under the first one's reason. The cuts come first, so that no document is
# dropped as the copy of one that they drop. A near-duplicate's twin and a line's first copy must be sure to stay,
# and a mix must weigh only what is left, so those three come last.
SELECTORS: list[Selector] = [
    cuts.WHERE,
    cuts.TOP,
    dedup.HELD_OUT,
    dedup.DUPLICATE,
    lengths.NO_TOKENS,
    lengths.TOO_LONG,
    decontamination.SELECTOR,
    near_dedup.SELECTOR,
    repeated_lines.SELECTOR,
    mixing.SELECTOR,
]


def selectors_of(options: ExportOptions, splits: Collection[str]) -> list[Selector]:
    """The selectors that an export with these options uses, in order. `splits` are those that have documents."""
    return [each for each in SELECTORS if each.is_wanted(options) and (can_leak(splits) or not each.needs_held_out)]
