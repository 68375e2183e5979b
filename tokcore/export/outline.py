"""An export's outline: its manifest before any work, and whether the published one may be replaced by it."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from tokcore import storage
from tokcore.core.columns import SOURCE
from tokcore.core.counts import Counts
from tokcore.core.errors import UsageError
from tokcore.core.options import describe_change, flag, flatten, json_digest, that_are_set
from tokcore.dataset.commit import store_tokenizer, sweep
from tokcore.dataset.fixed_names import FolderContents, claims_in, staged_in
from tokcore.dataset.manifest import MANIFEST, CountedFile, InputTotal, Manifest, totals_of
from tokcore.export.options import ExportOptions, ExportRequest
from tokcore.export.plan import UNGUARDED, ExportPlan, Limits, Piece, cut_pieces, name_prefix
from tokcore.export.selectors import selectors_of
from tokcore.export.sources import EVERY_FILE, Shape, SourceDataset, difference_in_meaning, end_id_of
from tokcore.run.recipe import refuse_replacing
from tokcore.run.shrinkage import ShrinkGuard
from tokcore.shards import shard_format
from tokcore.shards.folder import WORK, Folder, is_own_path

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
    """The export's manifest, but for its counts and files."""
    manifests = [each.manifest for each in sources]
    first, tokens = manifests[0], sum(each.counts.tokens + each.counts.padding for each in manifests)
    if options.shard_tokens and tokens > _MOST_SHARDS * max(options.shard_tokens, options.pack or 1):
        raise UsageError(
            f"--shard-tokens {options.shard_tokens} would make over {_MOST_SHARDS:,} shards of {tokens:,} tokens. "
            f"Give at least {-(-tokens // _MOST_SHARDS)}."
        )
    dtype = options.target.writer.only_dtype or (
        "uint16" if all(each.dtype == "uint16" for each in manifests) else "int32"
    )
    about = {
        "options": flatten(options),
        "sources": [{"path": each.folder.root, "fingerprint": each.manifest.fingerprint} for each in sources],
        "pad_id": shape.pad_id,
        "left_out": shape.left_out,
        "end_id": end_id_of(sources, options),
        "examples": _examples(sources, shape),
        "chat_template": next(filter(None, (each.chat_template for each in sources)), None),
    }
    # What is written follows from these alone, so a source that was only made again leaves the export current.
    content = (
        that_are_set(flatten(options)),
        _as_set(shape),
        first.tokenizer.sha256,
        [each.shards for each in manifests],
        *(hashlib.sha256(note).hexdigest() for note in notes.values()),
        *options.target.other_files(first.tokenizer.vocab_size),
    )
    return Manifest(
        made_by="export",
        fingerprint=_hash_of(content),
        format=options.format,
        dtype=dtype,
        width=first.width,
        tokenizer=first.tokenizer,
        schema=shape.schema,
        options=_shared_options(manifests, shape) | {"format": options.format, "dtype": dtype},
        counts=Counts(),
        by_input=[InputTotal(each.folder.root, len(each.manifest.inputs), None, None) for each in sources],
        export=about,
        inputs=[
            msgspec.structs.replace(file, name=name_prefix(number, sources) + file.name, records=None, tokens=None)
            for number, each in enumerate(manifests)
            for file in each.inputs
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


def _as_set(shape: Shape) -> dict[str, Any]:
    return that_are_set(msgspec.structs.asdict(shape))


def _hash_of(content: Any) -> str:
    return json_digest(content)


def _shared_options(manifests: Sequence[Manifest], shape: Shape) -> dict[str, Any]:
    first = manifests[0].options
    shared = {name: value for name, value in first.items() if all(m.options.get(name) == value for m in manifests)}
    splits = {name: share for each in reversed(manifests) for name, share in (each.options.get("split") or {}).items()}
    types = (first.get("field_types") or {}) | shape.widened
    return shared | {
        "tokenizer": first.get("tokenizer"),
        "label_field": first.get("label_field"),
        "keep_field": [name for name in first.get("keep_field") or () if name in shape.columns],
        "field_types": {name: kind for name, kind in types.items() if name in shape.columns},
        "split": dict(sorted(splits.items())) or None,
    }


def require_same_export(folder: Folder, published: Manifest | None, wanted: Manifest, source: SourceDataset) -> None:
    if published is None:
        return
    if published.export and wanted.export:
        old, new = published.export["options"], wanted.export["options"]
        old, new = that_are_set(old), that_are_set(new)
        other = difference_in_meaning((folder, published), source[:2])
        differences = [f"the tokenizer is another, since {other}"] if other else []
        for name in new | old:
            differences += describe_change(flag(name), old.get(name), new.get(name))
    else:
        differences = ["it is no export"]
    refuse_replacing(folder, differences)


def shrink_guard(
    request: ExportRequest, published: Manifest | None, wanted: Manifest, sources: Sequence[SourceDataset]
) -> ShrinkGuard:
    """Under --overwrite, other sources may have fewer records on purpose. A source that has vanished is no choice."""
    if not (published and published.export and wanted.export):
        return (
            ShrinkGuard(published.counts.written, 0, request.max_shrink)
            if published and request.max_shrink
            else UNGUARDED
        )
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
    return ShrinkGuard(read, written, request.max_shrink, hint if before[lost] > now.get(lost, 0) else "")


def still_current(published: Manifest | None, wanted: Manifest, contents: FolderContents) -> Manifest | None:
    """If the published shards are the wanted ones, their manifest, with its account of the sources renewed."""
    if published is None or not published.export or not wanted.export or published.fingerprint != wanted.fingerprint:
        return None
    if shard_format(published.format).fixed_name and claims_in(contents):
        return None  # A commit died while it was swapping files.
    if not all(file.path in contents and contents[file.path].size == file.bytes for file in published.files()):
        return None
    pairs = zip(published.export["sources"], wanted.export["sources"], strict=True)
    export = published.export | wanted.export | {"sources": [then | now for then, now in pairs]}
    figures = {file.name: (file.records, file.tokens) for file in published.inputs}
    renewed = with_figures(wanted, lambda name: figures.get(name, (0, 0)))
    return msgspec.structs.replace(
        published, options=wanted.options, export=export, by_input=renewed.by_input, inputs=renewed.inputs
    )


def sweep_leftovers(folder: Folder, listing: FolderContents, spared: Collection[str] = ()) -> None:
    """Of dead runs. Their claims stay until a commit has dealt with the files that they vouch for."""
    work = {path for path in listing if path.startswith(f"{WORK}/") and is_own_path(path)}
    sweep(folder, sorted(work.union(staged_in(listing)).difference(claims_in(listing), spared)))


def plan_export(
    folder: Folder,
    run: str,
    sources: Sequence[SourceDataset],
    options: ExportOptions,
    shape: Shape,
    wanted: Manifest,
    limits: Limits,
) -> tuple[ExportPlan, dict[str, list[Piece]]]:
    limits = limits.for_size(4 * shape.width * sum(each.manifest.counts.tokens for each in sources))
    pieces = cut_pieces(sources, shape, limits)
    counts = {split: len(pieces[split]) for split in wanted.splits | pieces if split in pieces}
    roots = [each.folder.root for each in sources]
    key = _hash_of((wanted.fingerprint, roots, limits, _stages_code()))[:12]
    about = wanted.fingerprint, options, shape, wanted.dtype
    return ExportPlan(run, key, folder.root, *about, counts, limits, roots, folder.skips_staging), pieces


def _stages_code() -> list[bytes]:
    """Working files have no format of their own, so only the code that wrote them may read them."""
    return [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]


def write_plan(
    plan: ExportPlan,
    pieces: Mapping[str, Sequence[Piece]],
    sources: Sequence[SourceDataset],
    wanted: Manifest,
    notes: Mapping[str, bytes],
) -> None:
    folder, theirs = plan.folder, sources[0].manifest.tokenizer
    tokenizer, files = store_tokenizer(
        folder, msgspec.structs.replace(theirs, spec=theirs.spec_in(sources[0].folder.root))
    )
    for name, data in plan.options.target.other_files(tokenizer.vocab_size).items():
        with folder.draft() as draft:
            draft.write(data)
            files.append(folder.stage(draft, name))
    plan.save(msgspec.structs.replace(wanted, tokenizer=tokenizer, other_files=files), "outline")
    plan.save({split: list(map(len, pieces[split])) for split in plan.pieces}, "sizes")
    for reason, note in notes.items():
        folder.write(plan.path(reason), note)
    for _ in plan.for_each(lambda task: plan.save(pieces[task[0]][task[1]], "piece", *task), plan.tasks()):
        pass
