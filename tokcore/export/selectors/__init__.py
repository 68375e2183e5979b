"""Selectors choose an export's documents. Each is a `Selector` in a module, and a line in the table here."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import NamedTuple

from tokcore.export.options import ExportOptions
from tokcore.export.selectors import dedup, mixing, no_tokens, too_long
from tokcore.export.selectors.selector import Selector


class Compiled(NamedTuple):
    """Stands for a selector that imports numba, which other exports should not wait for."""

    package: str
    is_wanted: Callable[[ExportOptions], bool]


# A document that several would drop counts under the first one's reason. A near-duplicate's twin must be sure to stay,
# and a mix must weigh only what is left, so those two come last.
SELECTORS: list[Selector | Compiled] = [
    dedup.HELD_OUT,
    dedup.DUPLICATE,
    no_tokens.SELECTOR,
    too_long.SELECTOR,
    Compiled("decontamination", lambda options: bool(options.decontaminate)),
    Compiled("near_dedup", lambda options: options.near_dedup),
    mixing.SELECTOR,
]


def selectors_of(options: ExportOptions) -> list[Selector]:
    return [
        resolve_name(f"{__name__}.{each.package}.selector:SELECTOR") if isinstance(each, Compiled) else each
        for each in SELECTORS
        if each.is_wanted(options)
    ]
