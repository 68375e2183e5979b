"""An export's outline: its manifest before any work, and whether the published one may be replaced by it."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from tokcore import storage
from tokcore.core.columns import SOURCE
from tokcore.core.counts import Counts
from tokcore.core.errors import UsageError
from tokcore.core.options import describe_change, flag, flatten, json_digest, that_are_set
from tokcore.dataset.manifest import MANIFEST, CountedFile, InputTotal, Manifest, format_version_of, totals_of
from tokcore.export.options import ExportOptions, ExportRequest
from tokcore.export.plan import UNGUARDED, name_prefix
from tokcore.export.selectors import selectors_of
from tokcore.export.shape import Shape, end_id_of
from tokcore.export.sources import EVERY_FILE, SourceDataset, difference_in_meaning
from tokcore.run.erasure import upstream_through
from tokcore.run.shrinkage import ShrinkGuard
from tokcore.shards.folder import Folder

_MOST_SHARDS = 100_000


def prepare(sources: Sequence[SourceDataset], options: ExportOptions, shape: Shape) -> dict[str, bytes]:
    """The notes that selectors make for their stages, by reason."""
    selectors = selectors_of(options, {shard.split for each in sources for shard in each.manifest.shards})
    return {
        each.reason: msgspec.msgpack.encode(each.prepare(sources, options, shape)) for each in selectors if each.prepare
    }


def outline(
    sources: Sequence[SourceDataset], options: ExportOptions, shape: Shape, notes: Mapping[str, bytes]
) -> Manifest:
    """The export's manifest, without its counts and files."""
    manifests = [each.manifest for each in sources]
    first, tokens = manifests[0], sum(each.counts.tokens + each.counts.padding for each in manifests)
    if options.shard_tokens and tokens > _MOST_SHARDS * max(options.shard_tokens, options.pack or 1):
        raise UsageError(
            f"--shard-tokens {options.shard_tokens} would make over {_MOST_SHARDS:,} shards of {tokens:,} "
            f"{first.unit}s. Give at least {-(-tokens // _MOST_SHARDS)}."
        )
    dtype = options.target.writer.only_dtype or (
        first.dtype if all(each.dtype == first.dtype for each in manifests) else "int32"
    )
    assert options.format, "`settled` has chosen one"
    if options.target.narrowest_dtype:
        dtype = shape.dtype
    about = {
        "options": flatten(options),
        "sources": [
            {"path": each.folder.root, "version": each.folder.version, "fingerprint": each.manifest.fingerprint}
            for each in sources
        ],
        "pad_id": shape.pad_id,
        "left_out": shape.left_out,
        "end_id": end_id_of(sources, options),
        "examples": _examples(sources, shape),
        "chat_template": next(filter(None, (each.chat_template for each in sources)), None),
    }
    if sources[0].is_unnumbered:
        about["unnumbered"] = True
    # What is written follows from these alone, so a source that was only made again leaves the export current.
    content = (
        that_are_set(flatten(options)),
        that_are_set(msgspec.structs.asdict(shape)),
        first.tokenizer and first.tokenizer.sha256,
        [each.shards for each in manifests],
        *(hashlib.sha256(note).hexdigest() for note in notes.values()),
        *(options.target.other_files(first.tokenizer.vocab_size) if first.tokenizer else ()),
    )
    files = [each.first_files for each in sources]
    return Manifest(
        format_version=format_version_of(shape.schema),
        made_by="export",
        fingerprint=json_digest(content),
        format=options.format,
        dtype=dtype,
        width=first.width,
        tokenizer=first.tokenizer,
        schema=shape.schema,
        options=_shared_options(manifests, shape) | {"format": options.format, "dtype": dtype},
        counts=Counts(),
        by_input=[InputTotal(each.folder.root, len(own), None, None) for each, own in zip(sources, files, strict=True)],
        upstream=[
            further
            for number, each in enumerate(sources)
            for further in upstream_through(each.folder, each.manifest, name_prefix(number, sources))
        ],
        export=about,
        inputs=[
            msgspec.structs.replace(file, name=name_prefix(number, sources) + file.name, records=None, tokens=None)
            for number, own in enumerate(files)
            for file in own
        ],
        shards=[],
    )


def _examples(sources: Sequence[SourceDataset], shape: Shape) -> list[str]:
    """`SourceDataset.examples` for the export. Where records lose their origins, all must be taken for examples."""
    starts = [name_prefix(number, sources) + start for number, each in enumerate(sources) for start in each.examples]
    is_mixed = SOURCE in shape.columns and any(each.has_plain_documents for each in sources)
    return starts if is_mixed or not starts else [EVERY_FILE]


def with_figures(outline: Manifest, figures: Callable[[str], Sequence[int | None]]) -> Manifest:
    """`figures` gives the records and tokens that the export took from an input file, by its name."""
    inputs = [CountedFile.of(file, figures(file.name)) for file in outline.inputs]
    totals = totals_of(inputs, [(each.path, each.files) for each in outline.by_input])
    # A dataset of a user's own strings has no files, and so no figures.
    return msgspec.structs.replace(outline, inputs=inputs, by_input=[each for each in totals if each.files])


def _shared_options(manifests: Sequence[Manifest], shape: Shape) -> dict[str, Any]:
    first = manifests[0].options
    shared = {name: value for name, value in first.items() if all(m.options.get(name) == value for m in manifests)}
    splits = {name: share for each in reversed(manifests) for name, share in each.settings.split.items()}
    types = (first.get("field_types") or {}) | shape.widened
    return shared | {
        "tokenizer": first.get("tokenizer"),
        "label_field": first.get("label_field"),
        "keep_field": [name for name in first.get("keep_field") or () if name in shape.columns],
        "field_types": {name: kind for name, kind in types.items() if name in shape.columns},
        "split": dict(sorted(splits.items())) or None,
    }


def export_differences(folder: Folder, published: Manifest, wanted: Manifest, source: SourceDataset) -> list[str]:
    """What makes them two exports, and not one export of sources that have changed."""
    if not (published.export and wanted.export):
        return ["it is no export"]
    old, new = that_are_set(published.export["options"]), that_are_set(wanted.export["options"])
    other = difference_in_meaning((folder, published), source[:2])
    differences = [f"the tokenizer is another, since {other}"] if other else []
    for name in new | old:
        differences += describe_change(flag(name), old.get(name), new.get(name))
    return differences


def shrink_guard(
    request: ExportRequest, published: Manifest | None, wanted: Manifest, sources: Sequence[SourceDataset]
) -> ShrinkGuard:
    """Under --overwrite, other sources may have fewer records on purpose. A source that has vanished is no choice."""
    if not (published and published.export and wanted.export):
        if published and request.max_shrink:
            return ShrinkGuard(published.counts.written, 0, request.max_shrink)
        return UNGUARDED
    before = {each["path"]: each.get("documents", 0) for each in published.export["sources"]}
    now = {each.folder.root: each.manifest.counts.written for each in sources}
    are_others = now.keys() - before.keys() or any(storage.stat(f"{path}/{MANIFEST}") for path in before.keys() - now)
    if request.overwrite and are_others and not request.max_shrink:
        return UNGUARDED
    lost = max(before, key=lambda path: before[path] - now.get(path, 0))
    hint = f"{lost} {'has fewer than it had' if lost in now else 'is no longer among the sources'}. "
    # `counts.read` has each further epoch's copies too. A mix has as many records as it takes to fill its tokens.
    read = sum(each.get("documents", 0) for each in published.export["sources"]) or published.counts.read
    is_same = that_are_set(published.export["options"]) == that_are_set(wanted.export["options"])
    written = published.counts.written if is_same and not request.exporting.mixes else 0
    guard = ShrinkGuard(read, written, request.max_shrink, hint if before[lost] > now.get(lost, 0) else "")
    return guard.without_erased(published, wanted.upstream or ())


def still_current(
    folder: Folder, published: Manifest | None, wanted: Manifest, contents: Mapping[str, storage.Stat]
) -> Manifest | None:
    """The published manifest with up-to-date facts about the sources, or None unless its shards are the wanted ones."""
    if published is None or not published.export or not wanted.export or published.fingerprint != wanted.fingerprint:
        return None
    if published.with_fixed_names != published.fixed_names:
        return None  # An older export, whose files have only their fixed names.
    if not all(file.path in contents and contents[file.path].size == file.bytes for file in published.files()):
        return None
    pairs = zip(published.export["sources"], wanted.export["sources"], strict=True)
    export = published.export | wanted.export | {"sources": [then | now for then, now in pairs]}
    figures = {file.name: (file.records, file.tokens) for file in published.inputs}
    renewed = with_figures(wanted, lambda name: figures.get(name, (0, 0)))
    return msgspec.structs.replace(
        published,
        upstream=wanted.upstream,
        options=wanted.options,
        export=export,
        by_input=renewed.by_input,
        inputs=renewed.inputs,
    )
