"""`tokcore preview`, which prints the estimate of a run, a comparison of tokenizers, and examples of what is lost."""

import contextlib
import sys
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING

from tokcore.core.errors import plural, size
from tokcore.core.runtime import EngineThreads
from tokcore.run.options import RejectLimit
from tokcore.tools.options import PreviewRequest
from tokcore_beam import process
from tokcore_beam.cli.fields import print_fields
from tokcore_beam.cli.flags import Command
from tokcore_beam.cli.terminal import Row, duration, print_json, print_rows, quoted, short
from tokcore_beam.jobs.call import Call

if TYPE_CHECKING:
    from tokcore.tools.preview import Preview

_WORTH_A_NOTE = 0.02  # The share of the input that the sample could not reach.
_QUOTED_CHARS = 100
_MOST_GROUPS = 20


def main(call: Call) -> None:
    from tokcore.tools.preview import preview
    from tokcore_beam.runners.local import usable_cores

    # One thread, since the CPU time that idle threads spend waiting would count as work.
    threads = EngineThreads(1, 1) if process.is_ours() else None
    with contextlib.redirect_stdout(sys.stderr):  # A step's prints must not get into the result.
        found = preview(call.options, call.running.workers or usable_cores(), threads)
    if call.display.json:
        print_json(found)
        return
    source = f"{plural(found.files, 'file')}, {size(found.input_bytes)}"
    basis = f"Estimated from a sample of {plural(found.sample.records, 'record')}"
    basis = "All of it was read, so the counts are exact" if found.sample.is_whole else basis
    notes = [("note", note) for note in _notes(found, call.options)]
    print_rows(f"Preview of {source}. {basis}.", [*_ledger_rows(found), *_output_rows(found), *notes])
    if len(found.tokenizers) > 1:
        print_rows("Tokenizers", _comparison(found))
    if found.tokenizers[0].bytes_per_token and (len(found.tokenizers) > 1 or call.options.by):
        print_rows(f"Bytes a token, by {call.options.by or 'file'} (more is better)", _bytes_rows(found))
    print_fields(found.fields, "the written records")
    _print_examples(found)


def _figure(found: "Preview", count: int) -> str:
    """An estimate is shown to three digits."""
    return f"{count if found.sample.is_whole else round(count, 3 - len(str(count))):,}"


def _ledger_rows(found: "Preview") -> Iterator[Row]:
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


def _output_rows(found: "Preview") -> Iterator[Row]:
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


def _notes(found: "Preview", request: PreviewRequest) -> Iterator[str]:
    from tokcore.run.tokenization import commonly_spelt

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


def _comparison(found: "Preview") -> Iterator[Row]:
    yield "", "ids", "tokens", "a word", "unknown", "size", "time", ""
    for each in found.tokenizers:
        rates = f"{each.tokens_per_word or 0:.2f}", f"{each.unknown_rate or 0:.2%}"
        costs = size(each.output_bytes), duration(each.seconds)
        yield short(each.name), f"{each.vocab_size:,}", _figure(found, each.counts.tokens), *rates, *costs, ""


def _bytes_rows(found: "Preview") -> Iterator[Row]:
    all_of = found.tokenizers
    yield "", *(short(each.name) for each in all_of), ""
    yield "all", *(f"{each.bytes_per_token or 0:.2f}" for each in all_of), ""
    groups = list(all_of[0].bytes_per_token_by)
    for name in groups[:_MOST_GROUPS]:
        yield quoted(name[:_QUOTED_CHARS]), *(f"{each.bytes_per_token_by.get(name, 0):.2f}" for each in all_of), ""
    if rest := groups[_MOST_GROUPS:]:
        yield "", f"and {len(rest):,} smaller, which --json lists"


def _print_examples(found: "Preview") -> None:
    for reason, examples in groupby(found.examples, lambda each: each.reason):
        rows: list[Row] = []
        for each in examples:
            place = f"near byte {each.near_byte:,}" if each.line is None else f"line {each.line}"
            text = "not quoted, since a step may mask or exclude it"
            if each.text is not None:
                text = quoted(each.text[:_QUOTED_CHARS]) + (" ..." if len(each.text) > _QUOTED_CHARS else "")
            rows.append((f"{short(each.source)}, {place}:", text))
            if each.detail:
                rows.append(("", each.detail))
        print_rows(f"{'Rejected' if reason in found.counts.rejected else 'Dropped'} as {reason}", rows)


COMMAND = Command(PreviewRequest, main)
