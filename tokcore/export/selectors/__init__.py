"""Selectors choose an export's documents. Each is a `Selector` in a module, and a line in the table here."""

from collections.abc import Callable, Collection, Container
from pkgutil import resolve_name
from typing import NamedTuple

from tokcore.export.options import ExportOptions
from tokcore.export.selectors import cuts, dedup, lengths, mixing, repeated_lines
from tokcore.export.selectors.selector import Selector, can_leak


class Compiled(NamedTuple):
    """Stands for a selector that imports numba, which other exports should not wait for."""

    module: str
    is_wanted: Callable[[ExportOptions], bool]

    def load(self) -> Selector:
        return resolve_name(f"{__name__}.{self.module}:SELECTOR")


# A document that several would drop counts under the first one's reason. The cuts come first, so that no document is
# dropped as the copy of one that they drop. A near-duplicate's twin and a line's first copy must be sure to stay,
# and a mix must weigh only what is left, so those three come last.
SELECTORS: list[Selector | Compiled] = [
    cuts.WHERE,
    cuts.TOP,
    dedup.HELD_OUT,
    dedup.DUPLICATE,
    lengths.NO_TOKENS,
    lengths.TOO_LONG,
    Compiled("decontamination", lambda options: bool(options.decontaminate)),
    Compiled("near_dedup", lambda options: options.near_dedup),
    repeated_lines.SELECTOR,
    mixing.SELECTOR,
]


def selectors_of(options: ExportOptions, splits: Collection[str]) -> list[Selector]:
    """The selectors that an export with these options uses, in order. `splits` are those that have documents."""
    wanted = [each.load() if isinstance(each, Compiled) else each for each in SELECTORS if each.is_wanted(options)]
    return [each for each in wanted if can_leak(splits) or not each.needs_held_out]


def selectors_with_messages(findings: Container[str]) -> list[Selector]:
    """For a finished export. A compiled selector has its findings under its module's name."""
    wanted = (each for each in SELECTORS if not isinstance(each, Compiled) or each.module in findings)
    return [each.load() if isinstance(each, Compiled) else each for each in wanted]
