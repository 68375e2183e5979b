"""What a preview finds, and how it says so."""

from collections.abc import Iterator
from itertools import groupby

import msgspec

from tokcore.core.counts import Counts
from tokcore.core.errors import duration, plural, short, size
from tokcore.core.summary import Paragraph, Row, Summarised, glimpse, quoted
from tokcore.run.options import RejectLimit
from tokcore.run.tokenization import commonly_spelt
from tokcore.tools.distributions import Fields
from tokcore.tools.options import PreviewRequest
from tokcore.tools.sample import Example

_WORTH_A_NOTE = 0.02  # The share of the input that the sample could not reach.
_QUOTED_CHARS = 100
_MOST_GROUPS = 20


class Sampled(msgspec.Struct, frozen=True):
    records: int
    is_whole: bool  # Then the counts are exact.
    unreached: float  # The share of the input that lies further into a file than the sample could get.


class Estimate(msgspec.Struct, frozen=True):
    """The whole job, with one tokenizer."""

    name: str
    vocab_size: int | None  # None without a tokenizer. The counts' `tokens` are then bytes of text.
    counts: Counts
    output_bytes: int
    # These four are of the records before truncation, and None if there are none.
    tokens_per_word: float | None
    unknown_rate: float | None
    bytes_per_token: float | None
    bytes_per_token_by: dict[str, float]  # For each input file, or each value of the field in --by.
    cpu_seconds: float
    seconds: float


class Preview(msgspec.Struct, Summarised, frozen=True, dict=True):
    """What a preview finds, as `--json` prints it. The figures outside `tokenizers` are the first tokenizer's."""

    files: int
    input_bytes: int
    units: int
    sample: Sampled
    counts: Counts
    splits: dict[str, int]
    output_bytes: int
    seconds: float
    workers: int  # Those that would have a unit to work on.
    tokenizers: list[Estimate]
    examples: list[Example]
    fields: Fields


def paragraphs_of(found: Preview, request: PreviewRequest) -> Iterator[Paragraph]:
    source = f"{plural(found.files, 'file')}, {size(found.input_bytes)}"
    basis = f"Estimated from a sample of {plural(found.sample.records, 'record')}"
    basis = "All of it was read, so the counts are exact" if found.sample.is_whole else basis
    notes = [("note", note) for note in _notes(found, request)]
    yield Paragraph(f"Preview of {source}. {basis}.", [*_ledger_rows(found), *_output_rows(found), *notes])
    if len(found.tokenizers) > 1:
        yield Paragraph("Tokenizers", list(_comparison(found)))
    if found.tokenizers[0].bytes_per_token and (len(found.tokenizers) > 1 or request.by):
        yield Paragraph(f"Bytes a token, by {request.by or 'file'} (more is better)", list(_bytes_rows(found)))
    yield from found.fields.paragraphs("the written records")
    yield from _examples(found)


def _figure(found: Preview, count: int) -> str:
    """An estimate is shown to three digits."""
    return f"{count if found.sample.is_whole else round(count, 3 - len(str(count))):,}"


def _ledger_rows(found: Preview) -> Iterator[Row]:
    counts = found.counts

    def row(name: str, count: int, note: str = "") -> Row:
        return name, _figure(found, count), f"{count / max(counts.read, 1):6.1%}", note

    yield "read", _figure(found, counts.read), "", ""
    yield row("written", counts.written)
    for name, reasons in (("dropped", counts.dropped), ("rejected", counts.rejected), ("changed", counts.changed)):
        for number, (reason, count) in enumerate(sorted(reasons.items(), key=lambda each: -each[1])):
            yield row("" if number else name, count, reason)
    if counts.truncated:
        yield row("truncated", counts.truncated)
    if len(found.splits) > 1:
        yield "splits", ", ".join(f"{name} {_figure(found, count)}" for name, count in found.splits.items())


def _output_rows(found: Preview) -> Iterator[Row]:
    counts, first = found.counts, found.tokenizers[0]
    if first.vocab_size is None:
        yield "text", f"{_figure(found, counts.tokens)} bytes"
    else:
        yield "tokenizer", f"{short(first.name)}, {first.vocab_size:,} ids"
        facts = [_figure(found, counts.tokens)]
        facts += [f"{first.tokens_per_word:.2f} a word"] if first.tokens_per_word else []
        facts += [f"{first.unknown_rate:.2%} unknown"] if first.unknown_rate else []
        yield "tokens", ", ".join(facts)
    if counts.trained is not None:
        yield "trained", f"{_figure(found, counts.trained)} tokens"
    if counts.padding:
        share = counts.padding / (counts.padding + counts.tokens)
        yield "padding", f"{_figure(found, counts.padding)} tokens, {share:.1%}"
    yield "size", f"about {size(found.output_bytes)}"
    yield "time", f"about {duration(found.seconds)} with {plural(found.workers, 'worker')} on cores like this machine's"


def _notes(found: Preview, request: PreviewRequest) -> Iterator[str]:
    counts = found.counts
    if RejectLimit(request.max_rejects).exceeded(counts.total_rejected, counts.read):
        yield f"a run would stop, since it rejects more than --max-rejects {request.max_rejects}"
    elif not counts.written:
        yield "no record of the sample would be written"
    elif request.tokenizing.parse_special_tokens is None and (token := commonly_spelt(counts)):
        yield f"a run would stop, since most records spell {token}: give --parse-special-tokens, or its opposite"
    if found.sample.unreached >= _WORTH_A_NOTE:
        yield (
            f"{found.sample.unreached:.0%} of the input lies deep in files that must be read from their start, "
            "and is taken to be like their beginnings; a larger --sample-bytes reads further"
        )


def _comparison(found: Preview) -> Iterator[Row]:
    yield "", "ids", "tokens", "a word", "unknown", "size", "time", ""
    for each in found.tokenizers:
        rates = f"{each.tokens_per_word or 0:.2f}", f"{each.unknown_rate or 0:.2%}"
        costs = size(each.output_bytes), duration(each.seconds)
        yield short(each.name), f"{each.vocab_size:,}", _figure(found, each.counts.tokens), *rates, *costs, ""


def _bytes_rows(found: Preview) -> Iterator[Row]:
    all_of = found.tokenizers
    yield "", *(short(each.name) for each in all_of), ""
    yield "all", *(f"{each.bytes_per_token or 0:.2f}" for each in all_of), ""
    groups = list(all_of[0].bytes_per_token_by)
    for name in groups[:_MOST_GROUPS]:
        yield quoted(name[:_QUOTED_CHARS]), *(f"{each.bytes_per_token_by.get(name, 0):.2f}" for each in all_of), ""
    if rest := groups[_MOST_GROUPS:]:
        yield "", f"and {len(rest):,} smaller, which --json lists"


def _examples(found: Preview) -> Iterator[Paragraph]:
    for reason, examples in groupby(found.examples, lambda each: each.reason):
        rows: list[Row] = []
        for each in examples:
            place = f", line {each.line}" if each.line else f", near byte {each.near_byte:,}" if each.near_byte else ""
            rows.append((f"{short(each.source)}{place}:", glimpse(each.text)))
            rows += [("", each.detail)] if each.detail else []
        yield Paragraph(f"{'Rejected' if reason in found.counts.rejected else 'Dropped'} as {reason}", rows)
