"""One self-contained HTML page about a dataset. It has no script, and loads nothing."""

import html
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tokcore import storage
from tokcore.core.columns import IDS, LABELS, LENGTH, NO_LOSS
from tokcore.core.errors import UsageError, plural, printable
from tokcore.core.ragged import Ragged, even_runs
from tokcore.dataset.manifest import Manifest, own_encoder, reader_of
from tokcore.dataset.pages import size_of
from tokcore.encoders.encoder import FramedEncoder
from tokcore.export.selection import decontamination_note, epochs_of, export_warnings, figured_sources
from tokcore.shards.folder import Folder, Shard
from tokcore.tools.dropped import Drop, find_drops, find_unlisted
from tokcore.tools.inspection import Counted, Lengths, describe_record, input_totals, largest, spread, uncounted_note

# The pieces of HTML that the report's sections are made of.

Bar = tuple[str, int, str]  # A heading as HTML, a count, and a CSS class.


def escaped(text: str) -> str:
    """Everything that is not the page's own goes through here."""
    return html.escape(printable(text))


def section(content: str, kind: str = "") -> str:
    return f'<section class="{kind}">{content}</section>\n'


def bar_table(bars: Iterable[Bar], total: int, longest: int = 0) -> str:
    rows = (
        f'<tr><th scope="row">{heading}</th><td class="count">{count:,}</td>'
        f'<td class="share">{count / max(total, 1):.1%}</td>'
        f'<td><div class="bar {kind}" style="width:{percent(count, longest or total)}"></div></td></tr>\n'
        for heading, count, kind in bars
    )
    return f"<table>{''.join(rows)}</table>"


def percent(count: int, whole: int) -> str:
    return f"{max(100 * count / whole, 1):.1f}%" if count else "0"


# The report's section on what an export took from each source.


def mix_section(manifest: Manifest) -> str:
    sources = figured_sources(manifest)
    if not sources:
        return ""
    bars = [
        (f"{escaped(posixpath.basename(each['path']))} <small>{epochs_of(each)}</small>", each["tokens"], "")
        for each in sources
    ]
    checked = decontamination_note(manifest)
    notes = [*([f"Checked {checked}."] if checked else []), *export_warnings(manifest, posixpath.basename)]
    table = bar_table(bars, sum(each["tokens"] for each in sources))
    return f"<h2>Tokens in train, by source</h2>{table}" + "".join(f"<p>{escaped(note)}</p>" for note in notes)


# The report's sections on what each input gave, and on the records that were dropped.

_INPUTS, _EXAMPLES, _EXAMPLE_CHARS = 20, 3, 400
_REACH = 64 << 20  # Bytes of a file that are read for the sake of an example.


def inputs_section(manifest: Manifest) -> str:
    totals, tokens = input_totals(manifest), manifest.counts.tokens
    parts = [_tokens_of("input", totals, tokens)] if 1 < len(totals) < len(manifest.inputs) else []
    note = uncounted_note(manifest)
    parts.append(_tokens_of("file", manifest.inputs, tokens))
    return "".join(parts) + (f"<p>{note[0].upper()}{note[1:]}.</p>" if note else "")


def _tokens_of(noun: str, counted: Sequence[Counted], total: int) -> str:
    shown = largest(counted, _INPUTS)
    if not shown:
        return ""
    # A page gets passed around, so it leaves out the folders that all paths share.
    shared = posixpath.commonprefix([posixpath.dirname(each.path) + "/" for each in counted]).rfind("/") + 1
    bars = [
        (f"{escaped(each.path[shared:])} <small>{plural(each.records or 0, 'record')}</small>", each.tokens or 0, "")
        for each in shown
    ]
    among = f"<p>These are the largest {len(shown)} of {len(counted):,}.</p>" if len(shown) < len(counted) else ""
    return f"<h2>Tokens by {noun}</h2>{bar_table(bars, total)}{among}"


def dropped_section(folder: Folder, manifest: Manifest) -> str:
    if not manifest.counts.dropped:
        return ""
    by_reason: dict[str, list[Drop]] = defaultdict(list)
    for drop in find_drops(folder, manifest, None, _EXAMPLES, _REACH):
        by_reason[drop.reason].append(drop)
    parts = [
        f"<h3>{escaped(reason)}</h3>{''.join(map(_example, drops))}" for reason, drops in sorted(by_reason.items())
    ]
    if unlisted := find_unlisted(folder, manifest):
        parts.append(f"<p>{escaped(unlisted.note)}</p>")
    return f"<h2>Dropped records</h2>{''.join(parts)}"


def _example(drop: Drop) -> str:
    place = drop.source and f"{posixpath.basename(drop.source)}, line {drop.line}"
    is_blank = drop.text is not None and not drop.text.strip()
    facts = " · ".join(filter(None, [place, drop.evidence, drop.note, "blank" * is_blank]))
    if drop.text is None or is_blank:
        return f"<p>{escaped(facts)}</p>"
    lines = "\n".join(map(escaped, drop.text[:_EXAMPLE_CHARS].split("\n")))
    return f"<p>{escaped(facts)}</p><blockquote>{lines}{' …' * (len(drop.text) > _EXAMPLE_CHARS)}</blockquote>\n"


# The report's style sheet.

COLOURS = 5
STYLE = """
:root { color-scheme: light dark; --ink: #1d2430; --faint: #5f6b7c; --paper: #f4f5f7; --card: #fff; --line: #dfe3e8;
  --bar: #3b74c4; --lost: #d9912f; --bad: #cc4b47 }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e4e8ee; --faint: #9aa6b6; --paper: #14181e; --card: #1d232b; --line: #333c48; --bar: #6a9fe8 }
}
body { margin: 0 auto; padding: 20px; max-width: 1100px; font: 14px/1.45 system-ui, sans-serif; color: var(--ink);
  background: var(--paper); overflow-wrap: anywhere }
h1 { margin: 0; font-size: 22px }
h2 { margin: 0 0 8px; font-size: 15px }
h3 { margin: 12px 0 2px; font-size: 14px }
p { margin: 4px 0; color: var(--faint) }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 420px), 1fr)); gap: 14px;
  margin-top: 14px }
section { padding: 14px 16px; background: var(--card); border: 1px solid var(--line); border-radius: 8px }
section.wide { grid-column: 1 / -1 }
table + h2, p + h2 { margin-top: 14px }
table { width: 100%; border-collapse: collapse; table-layout: fixed }
th { width: 38%; text-align: left; font-weight: normal }
td { padding: 2px 0 2px 8px }
td.count { width: 22%; text-align: right; font-variant-numeric: tabular-nums }
td.share { width: 62px; text-align: right; color: var(--faint); white-space: nowrap }
.bar { height: 12px; border-radius: 2px; background: var(--bar) }
.bar.dropped { background: var(--lost) }
.bar.rejected { background: var(--bad) }
.histogram { display: flex; align-items: flex-end; gap: 2px; height: 130px; border-bottom: 1px solid var(--line) }
.histogram div { flex: 1; background: var(--bar); border-radius: 2px 2px 0 0 }
.axis { display: flex; justify-content: space-between; color: var(--faint); font-size: 12px }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 420px), 1fr)); gap: 0 46px;
  align-items: start }
small { color: var(--faint) }
.pair small:not(:empty)::before { content: " id " }
code, .text { font: 13px/1.7 ui-monospace, monospace; white-space: pre-wrap }
.text { margin-bottom: 10px }
.text span, code { padding: 2px 0; border-radius: 2px }
.t0, code { background: #4c8dff38 } .t1 { background: #ffb02e45 } .t2 { background: #2fbf7138 }
.t3 { background: #f0629238 } .t4 { background: #9c6ade38 }
blockquote { margin: 0 0 8px; padding-left: 10px; border-left: 3px solid var(--lost); white-space: pre-wrap;
  font: 13px/1.5 ui-monospace, monospace }
.trained { text-decoration: underline; text-underline-offset: 4px } .no-loss { color: var(--faint) }
.text span:empty::after { content: "\\2205"; color: var(--faint) }
"""


# A dataset's commonest tokens, and sample records cut into their tokens.

COUNTED_IDS = 20_000_000
_COUNTED_SHARDS = 64
_RUN_IDS = 100_000
_MOST_RECORDS = 2 << 20  # Of one shard, where nanoGPT's has a whole split.


class Common(NamedTuple):
    tokens: list[tuple[Any, int]]  # An id, or ELMo's row of them, and how often it came up.
    counted: int


def commonest(folder: Folder, manifest: Manifest, shards: Sequence[Shard], most: int) -> Common:
    tally: Counter[Any] = Counter()
    for ids in _sampled_ids(folder, manifest, shards):
        if ids.ndim == 1:
            counts = np.bincount(ids)
            tally.update(dict(zip(np.flatnonzero(counts).tolist(), counts[counts > 0].tolist(), strict=True)))
        else:
            tally.update(map(tuple, ids.tolist()))
    return Common(sorted(tally.items(), key=lambda each: (-each[1], each[0]))[:most], tally.total())


def _sampled_ids(folder: Folder, manifest: Manifest, shards: Sequence[Shard]) -> Iterator[np.ndarray]:
    """All of a small split; of a large one, stretches from all over. No padding."""
    stored = manifest.width * (1 + manifest.counts.padding / max(manifest.counts.tokens, 1))
    if sum(shard.tokens for shard in shards) * stored > COUNTED_IDS:
        shards = spread(shards, _COUNTED_SHARDS)
    share = COUNTED_IDS / max(sum(shard.tokens for shard in shards) * stored, 1)
    for shard in shards:
        reader = reader_of(folder, manifest, shard)
        lengths = reader.read(0, min(shard.records, _MOST_RECORDS), [LENGTH])[LENGTH].to_numpy()
        runs = list(even_runs(lengths * stored, _RUN_IDS))
        for start, stop in spread(runs, max(1, int(share * max(len(runs), shard.tokens * stored / _RUN_IDS)))):
            yield Ragged.from_arrow(reader.read(start, stop, [IDS])[IDS]).head(lengths[start:stop]).values


def as_pieces(encoder: FramedEncoder, ids: list[Any]) -> list[tuple[str, list[Any]]]:
    """The text that each token adds. Tokens that make a character only together stay together."""
    pieces: list[tuple[str, list[Any]]] = []
    start, before, whole = 0, "", encoder.decode(ids)
    for stop in range(1, len(ids) + 1):
        text = encoder.decode(ids[:stop])
        if whole.startswith(text) and len(text) >= len(before):
            pieces.append((text[len(before) :], ids[start:stop]))
            start, before = stop, text
    return pieces


_HEAD = '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">\n<meta name="generator" content="tokcore">\n'
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_BINS, _CLASSES, _TOKENS, _SAMPLES, _SAMPLE_TOKENS, _FIELD_CHARS = 40, 20, 20, 6, 200, 80


def write_report(path: str, folder: Folder, manifest: Manifest, split: str, lengths: Lengths) -> None:
    found = storage.stat(path)
    if found and found.size and storage.read_bytes(path, 0, len(_HEAD)) != _HEAD.encode():
        raise UsageError(f"{path} is there already, and is no report of tokcore's. Give --html another name.")
    storage.write_file(path, render(folder, manifest, split, lengths).encode())


def render(folder: Folder, manifest: Manifest, split: str, lengths: Lengths) -> str:
    name, counts, tokenizer = escaped(posixpath.basename(folder.root)), manifest.counts, manifest.tokenizer
    held = f"{plural(counts.written, 'record')}, {plural(counts.tokens, 'token')}"
    if manifest.packed_to and manifest.export:
        held += f", packed into {plural(manifest.export['rows'], 'row')} of {manifest.packed_to:,}"
    about = f"{held} · {manifest.format}, {manifest.dtype} · {tokenizer.spec.name}, {tokenizer.vocab_size:,} ids"
    sections = [
        section(_funnel(manifest) + _splits(manifest) + _classes(manifest)),
        section(_lengths(lengths, split)),
    ]
    sections += [section(part, "wide") for part in (mix_section(manifest), inputs_section(manifest)) if part]
    if manifest.splits[split]:
        encoder = own_encoder(folder, manifest)
        sections += [section(part(folder, manifest, split, encoder), "wide") for part in (_samples, _commonest)]
    sections += [section(part, "wide") for part in [dropped_section(folder, manifest)] if part]
    return (
        f'{_HEAD}<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{name}: tokcore report</title>\n<style>{STYLE}</style>\n"
        f"<h1>{name}</h1>\n<p>{escaped(about)}</p>\n<main>\n{''.join(sections)}</main>\n</html>\n"
    )


def _funnel(manifest: Manifest) -> str:
    counts = manifest.counts
    losses = [
        (f"{kind}: {escaped(reason.replace('_', ' ').replace(':', ': '))}", count, kind)
        for kind, reasons in (("dropped", counts.dropped), ("rejected", counts.rejected))
        for reason, count in reasons.items()
    ]
    beside = {
        "records truncated": counts.truncated,
        "records repaired": counts.repaired,
        **{f"records changed by {escaped(step)}": count for step, count in counts.changed.items()},
        "trained tokens": counts.trained,
        "pad tokens": counts.padding,
        "unknown tokens": counts.unknown,
    }
    notes = " · ".join(f"{name}: {count:,}" for name, count in beside.items() if count)
    bars = bar_table([("read", counts.read, ""), *losses, ("written", counts.written, "")], counts.read)
    return f"<h2>From read to written</h2>{bars}" + (f"<p>{notes}</p>" if notes else "")


def _splits(manifest: Manifest) -> str:
    bars = [(escaped(name), size_of(shards).records, "") for name, shards in manifest.splits.items()]
    return f"<h2>Splits{', in rows' if manifest.packed_to else ''}</h2>{bar_table(bars, sum(bar[1] for bar in bars))}"


def _classes(manifest: Manifest) -> str:
    classes = sorted((manifest.counts.classes or {}).items(), key=lambda each: -each[1])
    if not classes:
        return ""
    bars = [(escaped(manifest.class_name(name)[:_FIELD_CHARS]), count, "") for name, count in classes[:_CLASSES]]
    if rest := classes[_CLASSES:]:
        bars.append((f"{len(rest):,} more", sum(count for _, count in rest), ""))
    return f"<h2>Classes</h2>{bar_table(bars, manifest.counts.written)}"


def _lengths(lengths: Lengths, split: str) -> str:
    title, bins = f"<h2>Lengths in {escaped(split)}, in tokens</h2>", lengths.histogram(_BINS)
    if not bins:
        return f"{title}<p>This split has no records.</p>"
    tallest = max(each.records for each in bins)
    columns = "".join(
        f'<div style="height:{percent(each.records, tallest)}" '
        f'title="{each.label}: {plural(each.records, "record")}"></div>'
        for each in bins
    )
    axis = "".join(f"<span>{label}</span>" for label in dict.fromkeys([bins[0].label, bins[-1].label]))
    summary = " · ".join(f"{name} {value:,}" for name, value in lengths.summary().items())
    return (
        f'{title}<div class="histogram" role="img" aria-label="Histogram of lengths">{columns}</div>'
        f'<div class="axis">{axis}</div><p>{summary}</p><p>The tallest bar has {plural(tallest, "record")}.</p>'
    )


def _commonest(folder: Folder, manifest: Manifest, split: str, encoder: FramedEncoder) -> str:
    shards = manifest.splits[split]
    tokens, counted = commonest(folder, manifest, shards, _TOKENS)
    bars = [
        (f"<code>{escaped(encoder.decode([token]))}</code> <small>{_ids([token])}</small>", count, "")
        for token, count in tokens
    ]
    half = -(-len(bars) // 2)
    tables = "".join(bar_table(part, counted, tokens[0][1]) for part in (bars[:half], bars[half:]) if part)
    sampled = counted < size_of(shards).tokens
    note = f"<p>Counted in a sample of {plural(counted, 'token')}.</p>" if sampled else ""
    return f'<h2>Commonest tokens in {escaped(split)}</h2><div class="pair">{tables}</div>{note}'


def _ids(tokens: Sequence[Any]) -> str:
    """ELMo's rows are too long to show."""
    return " ".join(str(token) for token in tokens if isinstance(token, int))


def _samples(folder: Folder, manifest: Manifest, split: str, encoder: FramedEncoder) -> str:
    numbers = spread(range(size_of(manifest.splits[split]).records), _SAMPLES)
    shown = (_sample(describe_record(folder, manifest, split, number), encoder) for number in numbers)
    has_mask = manifest.counts.trained is not None and not manifest.options.get("target_field")
    key = "<p>Trained tokens are coloured and underlined. Grey ones have no loss.</p>" * has_mask
    return f"<h2>Records from {escaped(split)}</h2>{key}{''.join(shown)}"


def _sample(record: dict[str, Any], encoder: FramedEncoder) -> str:
    facts = [f"Record {record['number']:,}", plural(record["length"], "token")]
    if record["source"]:
        facts.append(f"{posixpath.basename(record['source'])}, line {record['line']}")
        facts += ["that file has changed since"] * bool(record["changed_sources"])
    facts += [f"{name}: {str(value)[:_FIELD_CHARS]}" for name, value in record["fields"].items()]
    facts = [f"<p>{escaped(' · '.join(facts))}</p>"]
    ids, labels = record[IDS][: record["length"]], record.get(LABELS)
    if "parts" in record:
        return "".join([*facts, _tokens(encoder, ids, [each != NO_LOSS for each in record[LABELS]])])
    target = ["<p>Its target:</p>", _tokens(encoder, [each for each in labels if each != NO_LOSS])] if labels else []
    return "".join([*facts, _tokens(encoder, ids), *target])


def _tokens(encoder: FramedEncoder, ids: list[Any], trained: list[bool] | None = None) -> str:
    # A long prompt would otherwise leave no room for the first answer.
    start = max(0, trained.index(True) - _SAMPLE_TOKENS // 2) if trained and any(trained) else 0
    spans, place = ["… " * bool(start)], start
    for number, (text, own) in enumerate(as_pieces(encoder, ids[start : start + _SAMPLE_TOKENS])):
        colour = f"t{number % COLOURS}"
        kind = colour if trained is None else f"{colour} trained" if trained[place] else "no-loss"
        spans.append(f'<span class="{kind}" title="{_ids(own)}">{escaped(text)}</span>' + "<br>" * text.endswith("\n"))
        place += len(own)
    return f'<div class="text">{"".join(spans)}{" …" * (len(ids) > start + _SAMPLE_TOKENS)}</div>\n'
