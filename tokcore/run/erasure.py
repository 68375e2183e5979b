"""Finds the records that a dataset still holds, though a later `exclude` list names them.

The list may be that of its own folder, or of a dataset that it was made from. A record is traced by its file and line.
The hashes of its ids prove it listed, as long as the version that saw them is kept. Failing that, the newest version's
drops do, for a file whose content is the same. Of any other file nothing is known, so its records count as excluded.
"""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache, cached_property
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.columns import LINE, ORIGINS, SOURCE
from tokcore.core.errors import DatasetError, TokcoreError
from tokcore.core.units import InputFile
from tokcore.dataset.drop_lists import read_list
from tokcore.dataset.first_files import first_files
from tokcore.dataset.id_lists import CHECKED_OUT_FROM, IdList, read_lists, read_seen
from tokcore.dataset.manifest import MANIFEST, Manifest, Upstream, reader_of
from tokcore.dataset.versions import PinnedFolder, Version, kept_versions, open_in
from tokcore.run.discretion import hides_rejects
from tokcore.run.receipts import read_receipts, receipts_of
from tokcore.run.recipe import EXCLUDE, steps_in
from tokcore.run.shrinkage import excluded_in
from tokcore.shards.folder import Folder, Shard, StoredFile

_ROWS_AT_ONCE = 1 << 16


def _lists_of(manifest: Manifest) -> list[tuple[str, str]]:
    return [(step.fields[0], step.files["ids"]) for step in steps_in(manifest.options) if step.use == EXCLUDE]


def upstream_through(folder: Folder, manifest: Manifest, prefix: str) -> list[Upstream]:
    """For a dataset that is made from this one, and that puts `prefix` before the names of its files."""
    dropped = excluded_in(manifest.counts.dropped)
    own = [] if manifest.export else [Upstream(folder.root, "", manifest.fingerprint, _lists_of(manifest), dropped)]
    return [
        Upstream(each.path, prefix + each.prefix, each.fingerprint, each.lists, each.excluded)
        for each in (*own, *_upstream_of(manifest))
    ]


def _upstream_of(manifest: Manifest) -> list[Upstream]:
    """An older export names only its own sources, and has their steps only if they agree."""
    if manifest.upstream or not manifest.export:
        return manifest.upstream or []
    sources, lists = manifest.export["sources"], _lists_of(manifest)
    return [
        Upstream(each["path"], f"{number}/" if sources[1:] else "", each["fingerprint"], lists, 0)
        for number, each in enumerate(sources)
    ]


class Erased:
    """Records, by the name of their file."""

    def __init__(self) -> None:
        self.lines: dict[str, list[np.ndarray]] = defaultdict(list)
        self.unknown: set[str] = set()  # Any record of these files may be one.
        self.shards: list[Shard] = []  # Those that can hold the `lines`, in the version whose ids were searched.
        self.is_by_ids = True  # Whether that search found them all.

    def __bool__(self) -> bool:
        return bool(self.lines or self.unknown)

    def add(self, rows: pa.RecordBatch, offset: int = 0) -> None:
        for name, lines in _by_source(rows["source"], rows["line"]):
            self.lines[name].append(lines + offset)


def _by_source(sources: pa.Array, lines: pa.Array) -> Iterator[tuple[str, np.ndarray]]:
    groups = pa.table({"source": sources, "line": lines}).group_by("source").aggregate([("line", "list")])
    for name, own in zip(groups["source"].to_pylist(), groups["line_list"], strict=True):
        yield name, own.values.to_numpy()


class Exclusions:
    """What the latest run in one folder excludes. A checkout answers to the dataset that it came from."""

    def __init__(self, root: str) -> None:
        note = Folder(root).at(CHECKED_OUT_FROM)
        self.folder = Folder(storage.read_bytes(note).decode() if storage.stat(note) else root)
        self._lists = read_lists(self.folder)
        self._listed_rows = cache(self._find_listed_rows)

    def beyond(self, lists: Collection[tuple[str, str]]) -> list[IdList]:
        """Those of its lists that are not among these."""
        return [each for each in self._lists if (each.field, each.sha256) not in lists]

    def is_newer_than(self, manifest: Manifest) -> bool:
        return not manifest.export and bool(self.beyond(_lists_of(manifest)))

    @cached_property
    def _newest(self) -> Version | None:
        """None unless it was made with the lists, which after a rollback or a crash it need not be."""
        newest = open_in(self.folder)
        return None if newest.manifest.export or self.is_newer_than(newest.manifest) else newest

    def version_with(self, fingerprint: str) -> Version | None:
        return next((each for each in kept_versions(self.folder) if each.manifest.fingerprint == fingerprint), None)

    def erased(self, lists: Collection[tuple[str, str]], then: Version | None, files: Iterable[InputFile]) -> Erased:
        """Of the records that were once read from `files` under `lists`. `then` is that version, if it is kept."""
        found, fields = Erased(), {each.field for each in self.beyond(lists)}
        searched = fields & {field for field, _ in lists}
        if then and searched and self._search_ids(then, found):
            fields -= searched
        if fields:
            self._search_drops({f"{EXCLUDE}:{field}" for field in fields}, files, found)
        return found

    def _search_ids(self, then: Version, found: Erased) -> bool:
        """Whether the version has all its hashes. What it shares with the newest holds no listed id."""
        shared = set(self._newest.manifest.receipt_files) if self._newest else set()
        pages = [page for page in then.manifest.receipt_files if page not in shared]
        if any(then.folder.fault_of(page) for page in pages):
            return False
        offset = 0
        for receipt in (each for page in pages for each in read_receipts(then.folder, page.path)):
            if not receipt.digests:  # An earlier release kept no hashes.
                return False
            offset = offset if receipt.unit and receipt.unit.start else 0
            try:
                rows = self._listed_rows(then.folder.root, receipt.seen) if receipt.seen else []
            except DatasetError:
                return False
            for each in rows:
                found.add(each, offset)
            found.shards += _placed(receipt.shards, offset) if rows else ()
            offset += receipt.lines
        return True

    def _find_listed_rows(self, root: str, seen: StoredFile) -> list[pa.RecordBatch]:
        found = []
        for rows in read_seen(PinnedFolder(root), seen, ["source", "line", "id"]):
            is_listed = np.any([each.holds(rows["id"].to_numpy()) for each in self._lists], axis=0)
            found += [rows.filter(is_listed)] if is_listed.any() else []
        return found

    def _search_drops(self, reasons: set[str], files: Iterable[InputFile], found: Erased) -> None:
        found.is_by_ids = False
        newest = self._newest
        now = {file.name: _identity(file) for file in first_files(*newest[:2])} if newest else {}
        same = {file.name: now.get(file.name) == _identity(file) for file in files}
        found.unknown.update(name for name, is_same in same.items() if not is_same)
        for listed in newest.manifest.drop_lists if newest else ():
            for rows in read_list(newest.folder, listed) if newest and reasons & listed.reasons.keys() else ():
                rows = rows.filter(pc.is_in(rows["reason"], pa.array(reasons)))
                for name, lines in _by_source(rows["source"], rows["line"]):
                    if same.get(name):
                        found.lines[name].append(lines)


def _placed(shards: Iterable[Shard], offset: int) -> list[Shard]:
    return [msgspec.structs.replace(shard, line_offset=offset) for shard in shards]


def _identity(file: InputFile) -> object:
    return file.content or (file.path, file.version)


class Stain(NamedTuple):
    """A sign that a version holds excluded records."""

    excluder: str  # The dataset whose list names them.
    file: str
    line: int | None  # None if the file's records cannot be judged.

    def __str__(self) -> str:
        if self.line is not None:
            return f"holds records that {self.excluder} has since excluded, such as {self.file}, line {self.line}"
        return f"may hold records that {self.excluder} has since excluded, since those of {self.file} cannot be checked"


class Stains:
    """Judges any number of versions, and reads each dataset's lists once."""

    def __init__(self) -> None:
        self.exclusions = cache(Exclusions)
        self.unreachable: dict[str, str] = {}  # Why a dataset's lists could not be read, by its path.

    def of(self, version: Version) -> Stain | None:
        own = self.exclusions(version.folder.root)
        try:
            return self._by_upstream(version) or self._by_own_list(version, own)
        except (DatasetError, FileNotFoundError, pa.ArrowException):  # Nothing is read unless some list is newer.
            return Stain(own.folder.root, "its damaged files", None)

    def _by_own_list(self, version: Version, own: Exclusions) -> Stain | None:
        folder, manifest, _ = version
        if not own.is_newer_than(manifest):
            return None
        erased = own.erased(_lists_of(manifest), version, first_files(folder, manifest))
        stain = _first_held(version, own.folder.root, erased, "", _shards_for(version, erased))
        if not stain and manifest.rejected_log and not hides_rejects(steps_in(manifest.options)):
            return Stain(own.folder.root, "its log of rejects", None)  # It quotes them.
        return stain

    def _by_upstream(self, version: Version) -> Stain | None:
        for source in _upstream_of(version.manifest):
            try:
                theirs = self.exclusions(source.path)
                if not theirs.beyond(source.lists):
                    if source.lists and not storage.stat(theirs.folder.at(MANIFEST)):
                        self.unreachable[source.path] = "It is gone."
                    continue
                then = theirs.version_with(source.fingerprint)
                files = first_files(*then[:2]) if then else _files_from(version, source.prefix)
                erased = theirs.erased(source.lists, then, files)
            except TokcoreError as error:  # A reader of the dataset may have no access to its sources.
                self.unreachable[source.path] = str(error)
                continue
            if stain := _first_held(version, theirs.folder.root, erased, source.prefix, version.manifest.shards):
                return stain
        return None


def _files_from(version: Version, prefix: str) -> Iterator[InputFile]:
    own = (file for file in first_files(*version[:2]) if file.name.startswith(prefix))
    return (msgspec.structs.replace(file, name=file.name.removeprefix(prefix)) for file in own)


def _shards_for(version: Version, erased: Erased) -> Iterable[Shard]:
    """Those of a run's version that can hold them."""
    folder, manifest, _ = version
    if erased.is_by_ids:
        return erased.shards
    if manifest.upstream or not manifest.receipt_files:  # Its units' files are not those that its records name.
        return manifest.shards
    names = {*erased.lines, *erased.unknown}
    receipts = (each for each in receipts_of(folder, manifest) if not names.isdisjoint(each.paths))
    paths = {shard.path for each in receipts for shard in each.shards}
    return (shard for shard in manifest.shards if shard.path in paths)


def _first_held(version: Version, excluder: str, erased: Erased, prefix: str, shards: Iterable[Shard]) -> Stain | None:
    """A record that is certainly excluded, or else a file whose records may be."""
    lines = {prefix + name: np.concatenate(parts) for name, parts in erased.lines.items()}
    unknown, doubt = {prefix + name for name in erased.unknown}, None
    wanted = pa.array({*lines, *unknown}, pa.string())
    for shard in shards if erased else ():
        for origins in _origins_in(version, shard):
            if origins is None:
                return Stain(excluder, "its shards, which name no origins,", None)
            origins = origins.filter(pc.is_in(origins["source"], wanted))
            for name, held in _by_source(origins["source"], origins["line"]):
                if name in lines and len(both := np.intersect1d(held, lines[name])):
                    return Stain(excluder, name.removeprefix(prefix), int(both[0]))
                if name in unknown:
                    doubt = doubt or Stain(excluder, name.removeprefix(prefix), None)
        if doubt and not lines:
            break
    return doubt


def _origins_in(version: Version, shard: Shard) -> Iterator[pa.RecordBatch | None]:
    reader = reader_of(version.folder, version.manifest, shard)
    for start in range(0, shard.records, _ROWS_AT_ONCE):
        if ORIGINS not in reader.columns and SOURCE not in reader.columns:
            yield None
            return
        rows = reader.read(start, min(start + _ROWS_AT_ONCE, shard.records), (ORIGINS, SOURCE, LINE))
        sources, lines = rows[ORIGINS].flatten().flatten() if ORIGINS in reader.columns else (rows[SOURCE], rows[LINE])
        yield pa.record_batch({"source": sources.cast(pa.string()), "line": lines})


def newer_list(folder: Folder, manifest: Manifest) -> str | None:
    """The path of a dataset whose list may name any record that this version read, even one that it dropped."""
    for each in upstream_through(folder, manifest, ""):
        with contextlib.suppress(TokcoreError):
            if Exclusions(each.path).beyond(each.lists):
                return each.path
    return None


def stained_versions(folder: Folder) -> list[int]:
    """The kept versions that hold excluded records, or may."""
    stains, newest = Stains(), open_in(folder)
    if not (newest.manifest.export or newest.manifest.upstream or stains.exclusions(folder.root).beyond(())):
        return []
    return [each.number for each in kept_versions(folder) if stains.of(each)]


def cure_for(version: Version, stain: Stain) -> str:
    """How to get a version that lacks the records."""
    root = version.folder.root
    if storage.stat(version.folder.at(CHECKED_OUT_FROM)):
        return f"Delete {root}, and check out a newer version"
    if version.number != open_in(version.folder).number:
        return f"Use a version that tokcore versions list does not mark, and see tokcore versions gc {root} --excluded"
    again = "Run its export again, without --append" if version.manifest.export else "Run its job again"
    if stain.excluder != root:
        again += ", after any dataset that lies between the two"
    return f"{again}. Then tokcore versions gc {root} --excluded clears its older versions"


def require_unstained(version: Version, consequence: str) -> None:
    """Before anything new is made of a version."""
    if stain := Stains().of(version):
        cure = cure_for(version, stain)
        raise DatasetError(f"Version {version.number} of {version.folder.root} {stain}. {consequence}. {cure}.")
