"""The rows of a summary that describe a dataset: what it holds, and what became of the records that were read."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from tokcore.chat.verdicts import verdicts_in
from tokcore.core.errors import plural, short
from tokcore.core.summary import Row, bar_rows, tally
from tokcore.dataset.manifest import Manifest, Settings
from tokcore.dataset.pages import size_of
from tokcore.shards.folder import Folder
from tokcore.tools.inspection import Lengths, spread

_MOST_CLASSES, _MOST_NAMES = 12, 200
_BINS, _SUMMARY_SHARDS = 6, 16


def contents(manifest: Manifest) -> str:
    counts = manifest.counts
    held = f"{plural(counts.written, 'record')}, {plural(counts.tokens, manifest.unit)}"
    shards = plural(len(manifest.shards), "shard")
    if manifest.tokenizer is None:
        return f"{held} of text in {shards} ({manifest.format})"
    return f"{held} in {shards} ({manifest.format}, {manifest.dtype})"


def tokenizer_row(manifest: Manifest) -> Row:
    if manifest.tokenizer is None:
        return "tokenizer", "none; to tokenize the text, give this dataset to tokcore run as --input"
    spec = manifest.tokenizer.spec
    engine = "built in" if spec.engine == "tokcore" else f"{spec.engine} {spec.engine_version}"
    return "tokenizer", f"{short(spec.name)}, {manifest.tokenizer.vocab_size:,} ids ({engine})"


def ledger_rows(folder: Folder, manifest: Manifest, with_sources: bool = True) -> list[Row]:
    """What became of the records that were read."""

    def row(name: str, count: int, note: str = "") -> Row:
        return name, f"{count:,}", note

    counts, parts = manifest.counts, manifest.schema.parts if manifest.schema else ()
    log = f"; listed in {short(folder.locate(manifest.rejected_log.path))}" if manifest.rejected_log else ""
    rows = [
        row("read", counts.read, "with each further epoch's copies" if _repeats(manifest) else ""),
        row("written", counts.written),
        row("dropped", counts.total_dropped, tally(counts.dropped)),
        row("rejected", counts.total_rejected, tally(counts.rejected) + log),
    ]
    if counts.changed:
        rows.append(("changed", f"texts, by step: {tally(counts.changed)}"))
    if counts.repaired:
        rows.append(row("repaired", counts.repaired, "had a lone surrogate, now U+FFFD"))
    if manifest.export:
        rows += _export_rows(manifest, manifest.export, with_sources)
        if counts.truncated:
            rows.append(row("truncated", counts.truncated, "were cut after their last answer that fits in a row"))
    elif not parts and (limits := _limits(manifest.settings)):
        rows.append(row("truncated", counts.truncated, limits))
    if counts.left_out:
        by = "the tokenizer" if "words" in counts.left_out else "the chat template"
        rows.append(("left out", f"by {by}: {tally(counts.left_out)}"))
    if counts.trained is not None:
        of_all = f"{counts.trained / max(counts.tokens, 1):.1%} of all"
        share = "of the targets" if manifest.settings.target_field else of_all
        rows.append(("trained", f"{plural(counts.trained, 'token')}, {share}"))
    if counts.padding:
        rows.append(("padding", f"{counts.padding:,} tokens, {counts.padding / (counts.padding + counts.tokens):.1%}"))
    if counts.unknown or (manifest.tokenizer and manifest.settings.label_field and not manifest.export):
        rows.append(("unknown", f"{plural(counts.unknown, 'token')}, {counts.unknown / max(counts.tokens, 1):.2%}"))
    rows += [*_class_rows(manifest), *_verdict_rows(folder, manifest, parts)]
    if len(splits := manifest.splits) > 1:
        sizes = {name: size_of(shards).records for name, shards in splits.items()}
        rows.append(("splits", tally(sizes) + (" (rows)" if manifest.packed_to else "")))
        rows += [("note", _why_empty(name, counts.written)) for name, size in sizes.items() if not size]
    return rows


def _verdict_rows(folder: Folder, manifest: Manifest, parts: Sequence[str]) -> list[Row]:
    found, total = verdicts_in(folder, manifest), manifest.counts.written
    if found is None:
        return [("prompts", "alone, with no answers to learn")] if parts else []
    if "chosen" not in parts:
        return [("verdicts", f"{found.contradicted:,} contradict another: the same completion has the other label")]
    longer, shorter = (f"{each / total:.1%}" for each in (found.chosen_is_longer, found.rejected_is_longer))
    rows: list[Row] = [
        ("pairs", f"{found.contradicted:,} contradict another: the same two sides have the opposite verdict"),
        ("", f"the longer side wins in {longer} of the pairs, and the shorter in {shorter}"),
    ]
    if manifest.tokenizer:
        rows.append(("note", "for a reward model, put prompt_ids before chosen_ids and before rejected_ids"))
    return rows


def _limits(settings: Settings) -> str:
    text, target = settings.max_length, settings.max_target_length
    if not settings.target_field or not (text or target):
        return f"were longer than {text:,} tokens" if text else ""
    return "had " + (f"a text over {text:,} tokens or " if text else "") + f"a target over {target or text:,} tokens"


def _class_rows(manifest: Manifest) -> Iterator[Row]:
    classes = manifest.counts.classes or {}
    if commonest := dict(Counter(classes).most_common(_MOST_CLASSES)):
        shown = [f"{manifest.class_name(name)}: {count:,}" for name, count in classes.items() if name in commonest]
        more = len(classes) - len(commonest)
        yield "classes", ", ".join(shown) + (f", and {more:,} more" if more else "")
    if manifest.settings.label_field and manifest.settings.field_types.get("label") == "string":
        are_plain = all(name.isprintable() and "," not in name for name in classes)
        is_pastable = are_plain and 0 < len(classes) <= _MOST_NAMES
        flag = f"--label-names {shlex.quote(','.join(classes))}" if is_pastable else "--label-names with the classes"
        yield "note", f"trainers take classes as numbers; to number them, add this to tokcore run: {flag} --overwrite"


def _repeats(manifest: Manifest) -> bool:
    export = manifest.export or {}
    return any(each.get("epochs", 0) > 1 for each in export.get("mix", {}).get("parts") or export.get("sources", ()))


def _why_empty(split: str, records: int) -> str:
    cure = "add records, or cut text files into more with --records"
    if records > 1:
        cure = f"change the shares in --split, or {cure}"
    there = "there is 1" if records == 1 else f"there are {records:,}"
    return f"{split} is empty, since a split takes whole records and {there}: {cure}"


def _export_rows(manifest: Manifest, export: Mapping[str, Any], with_sources: bool) -> list[Row]:
    from tokcore.export.selection import selector_summaries, source_summaries  # A run need not wait for it.

    options = export["options"]
    rows: list[Row] = [
        ("" if n else "sources", f"{short(path)}: {summary}")
        for n, (path, summary) in enumerate(source_summaries(manifest) if with_sources else ())
    ]
    for label, lines in groupby(selector_summaries(manifest, short), lambda row: row[0]):
        rows += [("" if n else label, text) for n, (_, text) in enumerate(lines)]
    if options["shuffle"] is not None:
        rows.append(("shuffled", f"with seed {options['shuffle']}"))
    if manifest.packed_to:
        length = ("at most " if options.get("no_pad") else "") + plural(manifest.packed_to, "token")
        rows.append(("rows", f"{export['rows']:,} of {length} ({options['pack_mode']})"))
    if export["left_out"]:
        why = "a packed row has no place for fields" if manifest.packed_to else "not alike in all the sources"
        rows.append(("left out", f"{', '.join(export['left_out'])}: {why}"))
    return rows


def histogram_rows(lengths: Lengths) -> list[Row]:
    bins = lengths.histogram(_BINS)
    return bar_rows([(each.label, each.records) for each in bins]) if len(bins) > 1 else []


def summary_length_rows(folder: Folder, manifest: Manifest) -> list[Row]:
    """A histogram for a closing summary. It reads only a few shards' lengths, however large the dataset is."""
    shards = spread(manifest.shards, _SUMMARY_SHARDS)
    rows = histogram_rows(Lengths(folder, manifest, shards))
    among = f", in {len(shards)} of the {len(manifest.shards):,} shards" if len(shards) < len(manifest.shards) else ""
    return [("lengths", f"records by their {manifest.unit}s{among}"), *rows] if rows else []
