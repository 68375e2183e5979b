"""One self-contained HTML page about a dataset. It has no script, and loads nothing.

This module gathers the figures and examples as plain text. `report.html.jinja` lays them out and escapes them.
"""

import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tokcore import storage
from tokcore.chat.verdicts import verdicts_in
from tokcore.core.columns import IDS, LENGTH
from tokcore.core.errors import UsageError, plural
from tokcore.core.ragged import Ragged, even_runs
from tokcore.core.summary import as_html
from tokcore.dataset.excerpts import ShownRecord, shown_ids, shown_record
from tokcore.dataset.manifest import Manifest, reader_of
from tokcore.dataset.pages import size_of
from tokcore.export.selection import export_warnings, figured_sources, selector_summaries
from tokcore.export.selectors.selector import epochs_of
from tokcore.tools.distributions import Fields
from tokcore.tools.dropped import REACH, Drop, find_drops, find_unlisted
from tokcore.tools.inspection import Split, input_tables, largest, spread, uncounted_note

_HEAD = '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">\n<meta name="generator" content="tokcore">\n'

# The most that the page shows of each.
_BINS, _CLASSES, _INPUTS, _TOKENS = 40, 20, 20, 20
_SAMPLES, _SAMPLE_TOKENS, _SAMPLE_CHARS, _FIELD_CHARS = 6, 200, 800, 80
_EXAMPLES, _EXAMPLE_CHARS = 3, 400  # Of each reason for drops.

# The limits of the sample in which the commonest tokens are counted.
_COUNTED_IDS = 20_000_000
_COUNTED_SHARDS = 64
_RUN_IDS = 100_000
_MOST_RECORDS = 2 << 20  # Of one shard, since nanoGPT's holds a whole split.


def write_report(path: str, split: Split, fields: Fields) -> None:
    found = storage.stat(path)
    if found and found.size and storage.read_bytes(path, 0, len(_HEAD)) != _HEAD.encode():
        raise UsageError(f"{path} is there already, and is no report of tokcore's. Give --html another name.")
    folder, manifest, _ = split.version
    sources = figured_sources(manifest)
    page = as_html(
        "tools/report.html.jinja",
        name=posixpath.basename(folder.root),
        manifest=manifest,
        split=split.name,
        funnel=_funnel(manifest),
        side_counts=_side_counts(manifest),
        splits=[_Bar(name, size_of(shards).records) for name, shards in manifest.splits.items()],
        classes=_classes(manifest),
        bins=split.lengths.histogram(_BINS),
        percentiles=split.lengths.summary(),
        sources=[_Bar(posixpath.basename(each["path"]), each["tokens"], aside=epochs_of(each)) for each in sources],
        source_notes=_source_notes(manifest) if sources else [],
        fields=fields,
        field_bars=[[_Bar(bar.label, bar.records) for bar in each.bars] for each in fields.distributions],
        inputs=list(_inputs(manifest)),
        uncounted=uncounted_note(manifest),
        verdicts=verdicts_in(folder, manifest),
        samples=[_sample(split, number) for number in spread(range(0 if split.stain else split.records), _SAMPLES)],
        commonest=_commonest(split),
        drops=list(map(_example, find_drops(split.version, None, _EXAMPLES, REACH))),
        unlisted=find_unlisted(split.version),
    )
    storage.write_file(path, page.encode())


# Counts, shown as tables of bars.


class _Bar(NamedTuple):
    label: str
    amount: int
    kind: str = ""  # A CSS class.
    aside: str | None = None  # In small print, after the label.


class _InputTable(NamedTuple):
    noun: str
    bars: list[_Bar]
    among: int  # How many there are, shown or not.


def _funnel(manifest: Manifest) -> list[_Bar]:
    counts = manifest.counts
    losses = [
        _Bar(f"{kind}: {reason.replace('_', ' ').replace(':', ': ')}", count, kind)
        for kind, reasons in (("dropped", counts.dropped), ("rejected", counts.rejected))
        for reason, count in reasons.items()
    ]
    return [_Bar("read", counts.read), *losses, _Bar("written", counts.written)]


def _side_counts(manifest: Manifest) -> list[tuple[str, int]]:
    counts = manifest.counts
    named = {
        "records truncated": counts.truncated,
        "records repaired": counts.repaired,
        **{f"records changed by {step}": count for step, count in counts.changed.items()},
        "trained tokens": counts.trained,
        "pad tokens": counts.padding,
        "unknown tokens": counts.unknown,
    }
    return [(f"{name}:", count) for name, count in named.items() if count]


def _classes(manifest: Manifest) -> list[_Bar]:
    classes = sorted((manifest.counts.classes or {}).items(), key=lambda each: -each[1])
    bars = [_Bar(manifest.class_name(name)[:_FIELD_CHARS], count) for name, count in classes[:_CLASSES]]
    if rest := classes[_CLASSES:]:
        bars.append(_Bar(f"{len(rest):,} more", sum(count for _, count in rest)))
    return bars


def _source_notes(manifest: Manifest) -> list[str]:
    notes = (f"{label.capitalize()} {text}." for label, text in selector_summaries(manifest, posixpath.basename))
    return [*notes, *export_warnings(manifest, posixpath.basename)]


def _inputs(manifest: Manifest) -> Iterator[_InputTable]:
    for noun, counted in input_tables(manifest).items():
        # A page gets passed around, so it leaves out the folders that all paths share.
        shared = posixpath.commonprefix([posixpath.dirname(each.path) + "/" for each in counted]).rfind("/") + 1
        bars = [
            _Bar(each.path[shared:], each.tokens or 0, aside=plural(each.records or 0, "record"))
            for each in largest(counted, _INPUTS)
        ]
        if bars:
            yield _InputTable(noun, bars, len(counted))


# The commonest tokens.


class _Commonest(NamedTuple):
    bars: list[_Bar]
    counted: int
    is_sampled: bool


def _commonest(split: Split) -> _Commonest | None:
    if split.encoder is None or split.stain:
        return None
    tally: Counter[Any] = Counter()  # By id, or by ELMo's row of them.
    for ids in _sampled_ids(split):
        if ids.ndim == 1:
            counts = np.bincount(ids)
            tally.update(dict(zip(np.flatnonzero(counts).tolist(), counts[counts > 0].tolist(), strict=True)))
        else:
            tally.update(map(tuple, ids.tolist()))
    tokens = sorted(tally.items(), key=lambda each: (-each[1], each[0]))[:_TOKENS]
    bars = [_Bar(split.encoder.decode([token]), count, "token", shown_ids([token])) for token, count in tokens]
    return _Commonest(bars, tally.total(), tally.total() < size_of(split.shards).tokens)


def _sampled_ids(split: Split) -> Iterator[np.ndarray]:
    """All of a small split; of a large one, stretches from all over. No padding."""
    manifest, shards = split.manifest, split.shards
    stored = manifest.width * (1 + manifest.counts.padding / max(manifest.counts.tokens, 1))  # Ids for each token.
    if size_of(shards).tokens * stored > _COUNTED_IDS:
        shards = spread(shards, _COUNTED_SHARDS)
    share = _COUNTED_IDS / max(size_of(shards).tokens * stored, 1)
    for shard in shards:
        reader = reader_of(split.folder, manifest, shard)
        lengths = reader.read(0, min(shard.records, _MOST_RECORDS), [LENGTH])[LENGTH].to_numpy()
        runs = list(even_runs(lengths * stored, _RUN_IDS))
        for start, stop in spread(runs, max(1, int(share * max(len(runs), shard.tokens * stored / _RUN_IDS)))):
            yield Ragged.from_arrow(reader.read(start, stop, [IDS])[IDS]).head(lengths[start:stop]).values


# Examples of the records that were written, and of those that were dropped.


def _sample(split: Split, number: int) -> ShownRecord:
    shards, about = split.opened, split.describe(number)
    record, origins = shards.record(number), shards.origins(number)
    sample = shown_record(number, record, origins, shards.schema, split.encoder, _SAMPLE_TOKENS)
    if about["changed_sources"]:
        sample.facts.append("that file has changed since")
    if "tags" in about:
        sample.facts.append(about["tags"][:_SAMPLE_CHARS])
    return sample


class _Example(NamedTuple):
    reason: str
    facts: list[str]
    lines: Sequence[str] = ()  # Empty if the text is blank, or cannot be shown.
    ends_early: bool = False


def _example(drop: Drop) -> _Example:
    place = drop.source and f"{posixpath.basename(drop.source)}, line {drop.line}"
    facts = [each for each in (place, drop.evidence, drop.note) if each]
    if drop.text is None:
        return _Example(drop.reason, facts)
    if not drop.text.strip():
        return _Example(drop.reason, [*facts, "blank"])
    return _Example(drop.reason, facts, drop.text[:_EXAMPLE_CHARS].split("\n"), len(drop.text) > _EXAMPLE_CHARS)
