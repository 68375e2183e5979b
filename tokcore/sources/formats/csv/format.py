"""CSV and TSV differ only in the delimiter that is tried first."""

import contextlib
import re
from collections.abc import Iterator
from functools import partial

from tokcore.sources.batch import Batch, Unreadable
from tokcore.sources.chunks import HEAD_BYTES
from tokcore.sources.format import InputFormat, OpenFile
from tokcore.sources.formats.csv.layout import TableLayout, find_layout, fits, likely_header
from tokcore.sources.formats.csv.quoting import has_enclosed_cells, quotes_are_text
from tokcore.sources.formats.csv.records import read_csv


def read(usual_delimiter: str, file: OpenFile) -> Iterator[Batch]:
    if layout := _layout(usual_delimiter, file):
        if quotes_are_text(file, layout):
            layout = layout._replace(quoted=False)
        yield from read_csv(file.anew(file.batch_bytes).text(), file.fields, file.max_bytes, layout)


def _layout(usual_delimiter: str, file: OpenFile) -> TableLayout | None:
    if not file.text_head.strip() and len(file.head) < HEAD_BYTES:
        return None
    return find_layout(file.text_head, file.fields, file.options.columns, usual_delimiter, file.options.quoting)


def _lost_quotes(usual_delimiter: str, file: OpenFile) -> str | None:
    """Earlier releases judged the quoting by the first bytes alone, or took a quote around a cell for a writer's."""
    layout = _layout(usual_delimiter, file)
    lost = layout and quotes_are_text(file, layout) and has_enclosed_cells(file, layout)
    return "was read without the quotes around some cells" if lost else None


def _resembles_a_table(file: OpenFile) -> bool:
    head, options = file.text_head, file.options
    if options.columns or re.split(r"[-_ ]", file.fields.all[0].name.lower())[0].encode() in head[:4096].lower():
        with contextlib.suppress(Unreadable):
            return fits(head, find_layout(head, file.fields, options.columns, "\t", options.quoting))
    return False


CSV = InputFormat(
    partial(read, ","),
    ("csv",),
    uncut_suffixes=("csv",),
    field_names=lambda file: likely_header(file.text_head, ","),
    correction=partial(_lost_quotes, ","),
)
TSV = InputFormat(
    partial(read, "\t"),
    ("tsv", "tab"),
    resembles=_resembles_a_table,
    uncut_suffixes=("tsv",),
    field_names=lambda file: likely_header(file.text_head, "\t"),
    correction=partial(_lost_quotes, "\t"),
)
