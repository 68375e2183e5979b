"""--append, on the launcher: whether the published export can be added to, and what it already has of the sources.

Every export lists the source shards that it took. `standing` goes on from there, on the workers.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import msgspec

from tokcore import storage
from tokcore.core.counts import Counts
from tokcore.core.options import describe_change, json_digest
from tokcore.core.stage import Scratch
from tokcore.dataset.drop_lists import DropList
from tokcore.dataset.manifest import Manifest
from tokcore.export.options import ExportOptions
from tokcore.export.outline import export_differences
from tokcore.export.plan import KEPT, PIECES, Appending, ExportPlan, ShardSlice, key_of, name_prefix
from tokcore.export.selection import Taken
from tokcore.export.selectors import selectors_of
from tokcore.export.sources import SourceDataset
from tokcore.export.standing import FILE_NAMES, GONE_SHARDS, TakenShard, cannot_append, lost_documents, require_whole
from tokcore.shards.folder import PRIVATE, Folder, Shard, StoredFile

_TAKEN = f"{PRIVATE}/taken"
_LLMC_BATCH = 4096  # Tokens. By default llm.c stops at a shard that has no more.
_SHARD_NUMBER = re.compile(r"/part-(\d+)-")
_ALIKE = {"pad_id": "the pad token", "end_id": "the end marker", "chat_template": "the chat template"}


class Totals(msgspec.Struct, frozen=True):
    """What the published export adds to the figures of the new documents."""

    counts: Counts = Counts()
    shards: list[Shard] = []
    by_file: dict[str, tuple[int, int]] = {}
    by_source: list[Taken] = []


TOTALS = Scratch("totals", Totals)


class Earlier(NamedTuple):
    """The published export, set against the sources as they are now."""

    manifest: Manifest
    spans: list[ShardSlice]  # Whole shards that have, or may have, documents which it took.
    new_spans: list[ShardSlice]
    gone: list[TakenShard]
    appending: Appending  # Its pieces are yet to be counted.


def obstacle_to_appending(options: ExportOptions) -> str | None:
    """Why an export with these options cannot grow, whatever its sources."""
    if options.target.fixed_name:
        return f"--format {options.format} is one file a split, which would have to be replaced"
    for selector in selectors_of(options, ()):
        if selector.stages and not selector.appends:
            return selector.why_no_append or f"new documents could change which are dropped as {selector.reason}"
    return None


def in_published_order(sources: Sequence[SourceDataset], published: Manifest | None) -> list[SourceDataset]:
    """Published rows name their sources by number, so those keep theirs, and added ones follow.

    A source that is not given is taken to have moved, if another is given in its place. Its documents will tell.
    """
    if not (published and published.export):
        return list(sources)
    others, ordered = list(sources), list[SourceDataset | None]()
    for then in published.export["sources"]:
        place = next((n for n, each in enumerate(others) if each.folder.root == then["path"]), None)
        ordered.append(None if place is None else others.pop(place))
    if ordered.count(None) > len(others):
        return list(sources)
    first, *rest = [*(each or others.pop(0) for each in ordered), *others]
    is_unnumbered = bool(rest) and (len(ordered) == 1 or bool(published.export.get("unnumbered")))
    return [first._replace(is_unnumbered=is_unnumbered), *rest]


def as_appended(folder: Folder, published: Manifest, wanted: Manifest, source: SourceDataset) -> Manifest:
    """The outline of the published export once it has grown. It is `wanted` itself if one export made just that."""
    if differences := export_differences(folder, published, wanted, source):
        raise cannot_append(
            folder.root,
            "; ".join(differences),
            "Give the options and the tokenizer that made it, or --overwrite in place of --append to replace it.",
        )
    assert published.export and wanted.export
    if published.fingerprint == wanted.fingerprint:
        return wanted
    fingerprint, appended = published.fingerprint, published.export.get("appended") or {"times": 0}
    if appended.get("sources") != wanted.fingerprint:
        fingerprint = json_digest((published.fingerprint, wanted.fingerprint))
        appended = {"times": appended["times"] + 1, "sources": wanted.fingerprint}
    return msgspec.structs.replace(wanted, fingerprint=fingerprint, export=wanted.export | {"appended": appended})


def require_appendable(
    folder: Folder,
    published: Manifest,
    wanted: Manifest,
    sources: Sequence[SourceDataset],
    contents: Mapping[str, storage.Stat],
) -> None:
    old, new = published.export or {}, wanted.export or {}
    if not _taken_file(published):
        raise cannot_append(
            folder.root,
            "an earlier release of tokcore made it, and did not record which documents it took",
            "Leave out --append once to export everything again. That export can be appended to.",
        )
    if len(sources) < len(old["sources"]):
        *_, left_out = Counter(each["path"] for each in old["sources"]) - Counter(each.folder.root for each in sources)
        cure = "Name it again, or give --overwrite in place of --append to export only the others."
        raise cannot_append(folder.root, f"{left_out} is no longer among its sources", cure)
    for file in published.files():
        if not file.path.startswith(KEPT) and (file.path not in contents or contents[file.path].size != file.bytes):
            raise cannot_append(folder.root, f"its file {file.path} is missing or damaged")
    differences = describe_change("the ids' type", published.dtype, wanted.dtype)
    differences += [f"{title} has changed" for name, title in _ALIKE.items() if old.get(name) != new.get(name)]
    if published.schema != wanted.schema:
        differences.append("its records would have other fields or columns than the published ones")
    if differences:
        raise cannot_append(folder.root, "; ".join(differences))
    if sources[0].is_unnumbered and (
        (any(each.examples for each in sources) and any(each.has_plain_documents for each in sources))
        or len({file.name for file in wanted.inputs}) < len(wanted.inputs)
    ):
        raise cannot_append(folder.root, "it had one source, so its rows could not be told from an added source's")


def _taken_file(manifest: Manifest) -> StoredFile | None:
    return next((file for file in manifest.other_files if file.path.startswith(f"{_TAKEN}-")), None)


def list_taken(plan: ExportPlan) -> StoredFile:
    """Writes the list of the sources' shards."""
    taken = {
        TakenShard(span.dataset, span.shard.split, span.shard.path, key_of(span.shard), span.first, span.records)
        for piece in plan.load_each(PIECES, plan.all_tasks())
        for span in piece.own_shards()
    }
    in_order = sorted(taken, key=lambda each: (each.dataset, each.split, each.first))
    return plan.folder.write_lines(_TAKEN, map(msgspec.json.encode, in_order))


def _taken_shards(folder: Folder, published: Manifest) -> Iterator[TakenShard]:
    file = _taken_file(published)
    assert file
    require_whole(folder, file)
    return map(msgspec.json.Decoder(TakenShard).decode, storage.read_lines(folder.at(file.path)))


def find_earlier(
    folder: Folder,
    published: Manifest,
    shards: Sequence[ShardSlice],
    sources: Sequence[SourceDataset],
    kept: Mapping[str, tuple[StoredFile, ...]],
    options: ExportOptions,
) -> Earlier:
    """`shards` are all those of the sources, and `kept` has the published facts by the key of their shard."""
    lists: dict[tuple[int | None, str | None], tuple[DropList, ...]] = defaultdict(tuple)
    for listed in published.drop_lists:
        lists[listed.dataset, listed.shard] += (listed,)
    taken = {(each.dataset, each.key): each for each in _taken_shards(folder, published)}
    spans, renumbers, spare = [], False, Counter[tuple[int, str]]()
    for span in shards:
        if then := taken.pop((span.dataset, key_of(span.shard)), None):
            spans.append(msgspec.structs.replace(span, is_known=True, drops=lists[span.dataset, then.path]))
            renumbers |= then.first != span.first
        else:
            spans.append(span)
            spare[span.dataset, span.shard.split] += span.shard.records
    gone = [
        msgspec.structs.replace(each, kept=kept.get(each.key, ()), drops=lists[each.dataset, each.path])
        for each in taken.values()
    ]
    for shard in gone:
        spare[shard.dataset, shard.split] -= shard.records
    if short := [dataset for (dataset, _), count in spare.items() if count < 0]:
        lacking = -sum(count for (dataset, _), count in spare.items() if dataset == short[0] and count < 0)
        detail = _shrunken_file(published, sources, short[0])
        raise lost_documents(folder.root, sources[short[0]].folder.root, lacking, detail)
    disturbed = {(shard.dataset, shard.split) for shard in gone}
    numbers = {shard.split: int(_SHARD_NUMBER.findall(shard.path)[-1]) + 1 for shard in published.shards}
    is_trainable = options.target.even_shards and all(shard.tokens > _LLMC_BATCH for shard in published.shards)
    appending = Appending({}, numbers, bool(gone), renumbers or bool(gone), _LLMC_BATCH + 1 if is_trainable else 0)
    earlier = [span for span in spans if span.is_known or (span.dataset, span.shard.split) in disturbed]
    return Earlier(published, earlier, [span for span in spans if not span.is_known], gone, appending)


def _files_by_source(published: Manifest, sources: Sequence[SourceDataset]) -> list[dict[str, int]]:
    """The size of each input file that a source had, by its name there."""
    files, counts = iter(published.inputs), {each.path: each.files for each in published.by_input}
    return [
        {
            file.name.removeprefix(name_prefix(number, sources)): file.size
            for file in islice(files, counts.get(then["path"], 0))
        }
        for number, then in enumerate((published.export or {})["sources"])
    ]


def _shrunken_file(published: Manifest, sources: Sequence[SourceDataset], dataset: int) -> str:
    now = {file.name: file.size for file in sources[dataset].first_files}
    for name, size in _files_by_source(published, sources)[dataset].items():
        if now.get(name, -1) < size:
            return f" ({name} is {'smaller than it was' if name in now else 'no longer among its input'})"
    return ""


def write_earlier(plan: ExportPlan, earlier: Earlier, sources: Sequence[SourceDataset]) -> None:
    """Saves what the workers need to know of the published export."""
    published = earlier.manifest
    by_file = {file.name: (file.records, file.tokens or 0) for file in published.inputs if file.records}
    by_source = list(map(Taken.of_figures, (published.export or {})["sources"]))
    TOTALS.save(plan, Totals(published.counts, list(published.shards), by_file, by_source))
    if earlier.gone:
        GONE_SHARDS.save(plan, earlier.gone)
        FILE_NAMES.save(plan, list(map(list, _files_by_source(published, sources))))
