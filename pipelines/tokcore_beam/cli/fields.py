"""The distributions of a dataset's fields and the records near a threshold, as `inspect` and `preview` print them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tokcore.core.errors import plural
from tokcore_beam.cli.terminal import Row, bar_rows, print_rows, quoted, short

if TYPE_CHECKING:
    from tokcore.tools.distributions import Fields, Near

_QUOTED_CHARS = 100


def print_fields(fields: "Fields", of: str) -> None:
    rows: list[Row] = []
    for each in fields.distributions:
        rows += [(each.field, each.facts), *bar_rows([(bar.label, bar.records) for bar in each.bars])]
    if rows:
        basis = f", estimated from {plural(fields.sampled, 'record')}" if fields.sampled else ""
        print_rows(f"Fields of {of}{basis}", rows)
    for near in fields.near:
        inside = f", in {short(near.dataset)}" if near.dataset else ""
        print_rows(f"Near {near.field}={near.threshold:.6g}, of {near.origin}{inside}", _neighbour_rows(near))


def _neighbour_rows(near: "Near") -> Iterator[Row]:
    for side, neighbours in (("below", near.below), ("at or above", near.above)):
        for each in neighbours:
            place = short(each.source or "") + (f", line {each.line}" if each.line else "")
            text = "not quoted, since a step may mask or exclude it"
            if each.text is not None:
                text = quoted(each.text[:_QUOTED_CHARS]) + (" ..." if len(each.text) > _QUOTED_CHARS else "")
            yield side, f"{each.value:.6g}", f"{place}{f', dropped as {each.dropped}' if each.dropped else ''}: {text}"
        if not neighbours:
            yield side, "none"
