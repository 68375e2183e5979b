"""How a result describes itself to a person: as titled rows, which a terminal prints and a notebook lays out."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from posixpath import basename
from typing import Any, NamedTuple, Self

from tokcore.core.errors import plural, printable

Row = tuple[str, ...]  # A label, any number of figures, and a text.

BAR = "█"
_BAR_CELLS, _QUOTED_CHARS = 24, 200


class Paragraph(NamedTuple):
    title: str
    rows: Sequence[Row] = ()


class Summarised:
    """A result whose fields are what `--json` prints. It overrides `paragraphs`, or is told how to make them."""

    __slots__ = ()

    def paragraphs(self) -> Iterable[Paragraph]:
        return vars(self).get("_paragraphs", tuple)()

    def summarised_by(self, make: Callable[[], Iterable[Paragraph]]) -> Self:
        """For a summary that needs more than the fields hold. It costs nothing unless it is shown."""
        vars(self)["_paragraphs"] = make
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_paragraphs": partial(list, list(self.paragraphs()))}

    def _repr_html_(self) -> str:
        return as_html("core/notebook.html.jinja", paragraphs=self.paragraphs(), records=())


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def quoted(text: str) -> str:
    """The start of a user's text. The quotes show where it has only spaces, or nothing."""
    return f'"{text[:_QUOTED_CHARS]}"' + (f" ... ({len(text):,} characters)" if len(text) > _QUOTED_CHARS else "")


def glimpse(text: str | None) -> str:
    """Less of it, for a list of many."""
    if text is None:
        return "not quoted, since a step may mask or exclude it"
    return quoted(text[: _QUOTED_CHARS // 2]) + (" ..." if len(text) > _QUOTED_CHARS // 2 else "")


def bar_rows(bars: Sequence[tuple[str, int]]) -> list[Row]:
    from rich.cells import cell_len

    widths, tallest = [cell_len(printable(label)) for label, _ in bars], max([1, *(count for _, count in bars)])
    return [
        ("", f"{' ' * (max(widths) - width)}{label} {BAR * math.ceil(_BAR_CELLS * count / tallest)} {count:,}")
        for width, (label, count) in zip(widths, bars, strict=True)
    ]


def as_html(template: str, **values: Any) -> str:
    """`template` is a path within the package. Every value is escaped as it is written."""
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Any:
    import jinja2

    how: dict[str, Any] = {"autoescape": True, "finalize": _as_shown, "trim_blocks": True, "lstrip_blocks": True}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tokcore", ""), undefined=jinja2.StrictUndefined, **how
    )
    environment.filters |= {"number": "{:,}".format, "plural": plural, "percent_of": _percent_of, "basename": basename}
    return environment


def _as_shown(value: Any) -> Any:
    """Autoescape deals with markup, but would let control and bidirectional characters through."""
    is_a_macros_result = hasattr(value, "__html__")
    return value if is_a_macros_result else printable(str(value))


def _percent_of(part: int, whole: int) -> str:
    """A bar's size in CSS. It is at least 1%, so that a few records can be seen."""
    return f"{max(100 * part / whole, 1):.1f}%" if part else "0"
