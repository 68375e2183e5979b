"""Finds the records that a dataset still holds, though a later `exclude` list names them.

The list may be that of its own folder, or of a dataset that it was made from. A record is traced by its file and line.
The hashes of its ids prove it listed, as long as the version that saw them is kept. Failing that, the newest version's
drops do, for a file whose content is the same. Of any other file nothing is known, so its records count as excluded.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.errors import DatasetError, TokcoreError
from tokcore.core.units import InputFile
from tokcore.dataset.drop_lists import read_list
from tokcore.dataset.first_files import first_files
from tokcore.dataset.id_lists import CHECKED_OUT_FROM, EXCLUSIONS, IdList, read_lists, read_seen
from tokcore.dataset.manifest import MANIFEST, Manifest, Upstream, reader_of
from tokcore.dataset.versions import PinnedFolder, Version, kept_versions, open_in
from tokcore.run.blueprint import EXCLUDE, steps_in
from tokcore.run.discretion import early_filters, hides_rejects
from tokcore.run.receipts import files_written_from, read_log, read_receipts
from tokcore.run.shrinkage import excluded_in
from tokcore.shards.folder import Folder, Shard, StoredFile
from tokcore.sources.text_datasets import TextDataset
from tokcore.steps.step import StepRecord

_QUOTING_REASONS = ("contaminated", "where")  # Of an export's drops, whose evidence has a record's words or values.
_DAMAGE = (DatasetError, FileNotFoundError, pa.ArrowException)


def _lists_of(manifest: Manifest) -> list[tuple[str, str]]:
    return [(step.fields[0], step.files["ids"]) for step in steps_in(manifest.options) if step.use == EXCLUDE]


def _as_upstream(folder: Folder, manifest: Manifest) -> Upstream:
    return Upstream(folder.root, "", manifest.fingerprint, _lists_of(manifest), excluded_in(manifest.counts.dropped))


def upstream_behind(datasets: Iterable[TextDataset]) -> list[Upstream]:
    """For a dataset that is made from these datasets of text."""
    return [further for each in datasets for further in upstream_through(*each.version[:2], each.prefix)]


def upstream_through(folder: Folder, manifest: Manifest, prefix: str) -> list[Upstream]:
    """For a dataset that is made from this one, and that puts `prefix` before the names of its files."""
    own = [] if manifest.export else [_as_upstream(folder, manifest)]
    return [msgspec.structs.replace(each, prefix=prefix + each.prefix) for each in (*own, *_upstream_of(manifest))]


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
    """The records that one dataset's newer lists name, by their file and line."""

    def __init__(self, excluder: str, prefix: str) -> None:
        """Files get `prefix` before their names, as they have it in the version that is being judged."""
        self.excluder, self.prefix = excluder, prefix
        self.lines: dict[str, list[np.ndarray]] = defaultdict(list)
        self.unknown: set[str] = set()  # Any record of these files may be one.
        self.searched: Version | None = None  # The version whose ids showed all of them, if one did.
        self.shards: list[Shard] = []  # Those of that version that can hold them.

    def __bool__(self) -> bool:
        return bool(self.lines or self.unknown)

    def may_hold(self, name: str, lines: Sequence[int] | np.ndarray) -> bool:
        return name in self.unknown or any(np.isin(lines, each).any() for each in self.lines.get(name, ()))


def _by_source(rows: pa.RecordBatch) -> Iterator[tuple[str, np.ndarray]]:
    """The name of each file, with its rows' lines. Rows that have no origin are left out."""
    groups = pa.table(rows.select(["source", "line"]).drop_null()).group_by("source").aggregate([("line", "list")])
    for name, own in zip(groups["source"].to_pylist(), groups["line_list"], strict=True):
        yield name, own.values.to_numpy()


def _dropped_lines(version: Version, is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, str, np.ndarray]]:
    """Of the drops whose reason `is_wanted`: the path of their list, the name of their file, and their lines."""
    for listed in version.manifest.drop_lists:
        if reasons := list(filter(is_wanted, listed.reasons)):
            for rows in read_list(version.folder, listed):
                for name, lines in _by_source(rows.filter(pc.is_in(rows["reason"], pa.array(reasons)))):
                    yield listed.file.path, name, lines


def _rejected_lines(version: Version) -> Iterator[tuple[str, str, np.ndarray]]:
    """The same for its rejects, which no list has judged."""
    folder, manifest, _ = version
    if log := manifest.rejected_log:
        names = {file.path: file.name for file in first_files(folder, manifest)}
        yield from ((log.path, each.file, np.array([each.line])) for each in read_log(folder, log, names))


def _origin_of(root: str) -> str:
    """Empty unless it is a checkout."""
    return Folder(root).read_if_there(CHECKED_OUT_FROM).decode()


class Exclusions:
    """What the latest run in one folder excludes. A checkout answers to the dataset that it came from."""

    def __init__(self, root: str) -> None:
        self.folder = Folder(_origin_of(root) or root)
        self._lists = read_lists(self.folder)
        self._listed_rows = cache(self._find_listed_rows)

    def beyond(self, lists: Collection[tuple[str, str]]) -> list[IdList]:
        """Those of its lists that are not among these."""
        return [each for each in self._lists if (each.field, each.sha256) not in lists]

    def is_newer_than(self, manifest: Manifest) -> bool:
        return not manifest.export and bool(self.beyond(_lists_of(manifest)))

    @cached_property
    def _newest(self) -> Version | None:
        """The newest version that was made with these lists. After a rollback or a crash, the published one was not."""
        versions = kept_versions(self.folder)
        made_so = (each for each in versions if not (each.manifest.export or self.is_newer_than(each.manifest)))
        return max(made_so, key=lambda each: each.number, default=None)

    def erased(self, holder: Version, source: Upstream, then: Version | None) -> Erased:
        """Of the records that `holder` took from `source`. `then` is the version that it read, if that is kept."""
        found, fields = Erased(self.folder.root, source.prefix), {each.field for each in self.beyond(source.lists)}
        searched = fields & {field for field, _ in source.lists}
        if then and searched and self._search_ids(then, found):
            fields -= searched
        if not fields:
            found.searched = then
            return found
        folder, manifest, _ = then or holder
        prefix = source.prefix if then else ""  # The holder's names have it already.
        files = {prefix + file.name: _identity(file) for file in first_files(folder, manifest)}
        self._search_drops({f"{EXCLUDE}:{field}" for field in fields}, files, steps_in(manifest.options), found)
        return found

    def _search_ids(self, then: Version, found: Erased) -> bool:
        """Adds the records whose ids are listed. Gives False if the version lacks some of its hashes."""
        # A page of receipts that the newest version has too holds no listed id.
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
            for name, lines in chain.from_iterable(map(_by_source, rows)):
                found.lines[found.prefix + name].append(lines + offset)
            if rows:
                found.shards += (msgspec.structs.replace(shard, line_offset=offset) for shard in receipt.shards)
            offset += receipt.lines
        return True

    def _find_listed_rows(self, root: str, seen: StoredFile) -> list[pa.RecordBatch]:
        found = []
        for rows in read_seen(PinnedFolder(root), seen, ["source", "line", "id"]):
            is_listed = np.any([each.holds(rows["id"].to_numpy()) for each in self._lists], axis=0)
            if is_listed.any():
                found.append(rows.filter(is_listed))
        return found

    def _search_drops(
        self, reasons: set[str], files: dict[str, object], steps: list[StepRecord], found: Erased
    ) -> None:
        """`files`, each with its identity, and `steps` are as they were when the records were read."""
        newest, prefix = self._newest, found.prefix
        now = {prefix + file.name: _identity(file) for file in first_files(*newest[:2])} if newest else {}
        found.unknown.update(name for name in files if name.startswith(prefix) and files[name] != now.get(name))
        if newest is None:
            return
        for _, name, lines in chain(_dropped_lines(newest, reasons.__contains__), _rejected_lines(newest)):
            if prefix + name in files and prefix + name not in found.unknown:
                found.lines[prefix + name].append(lines)
        # A new step may drop a listed record before `exclude` sees it, and then no drop shows that it is listed.
        if any(step not in steps for step in early_filters(steps_in(newest.manifest.options))):
            others = _dropped_lines(newest, lambda reason: reason not in reasons)
            found.unknown.update(prefix + name for _, name, _ in others)


def _identity(file: InputFile) -> object:
    return file.content or (file.path, file.version)


class Stained(DatasetError):
    """Nothing new may be made of a version that holds excluded records."""


class Stain(NamedTuple):
    """A sign that a version holds excluded records."""

    excluder: str  # The dataset whose list names them.
    file: str
    line: int | None  # None if the file's records cannot be judged.
    is_only_quoted: bool = False  # Then no shard has them.

    def __str__(self) -> str:
        if self.is_only_quoted:
            return f"may quote records that {self.excluder} has since excluded, in {self.file}"
        if self.line is not None:
            return f"holds records that {self.excluder} has since excluded, such as {self.file}, line {self.line}"
        return f"may hold records that {self.excluder} has since excluded, since those of {self.file} cannot be checked"


class Stains:
    """Judges any number of versions, and reads each dataset's lists once."""

    def __init__(self) -> None:
        self._exclusions = cache(Exclusions)
        self.gone: list[str] = []  # Sources that had a list, and are no longer where they were.
        self.unreachable: dict[str, str] = {}  # Why a dataset's lists could not be read, by its path.

    def of(self, version: Version) -> Stain | None:
        quoted = None
        try:
            for erased in self._erased_from(version):
                if stain := _first_held(version, erased):
                    return stain
                quoted = quoted or _first_quoted(version, erased)
        except _DAMAGE:  # Nothing is read unless some list is newer.
            return Stain(version.folder.root, "its damaged files", None)
        return quoted

    def withheld(self, version: Version) -> Callable[[str | None, int | None], bool]:
        """Given the name of a record's file and its line, says whether it may have been excluded since."""
        try:
            found = list(filter(None, self._erased_from(version)))
        except _DAMAGE:
            return lambda name, line: True
        return lambda name, line: any(name is None or erased.may_hold(name, [line or 0]) for erased in found)

    def _erased_from(self, version: Version) -> Iterator[Erased]:
        """For each dataset that has a newer list: those upstream, and then its own."""
        folder, manifest, _ = version
        for source in _upstream_of(manifest):
            with self._reaching(source.path):
                theirs = self._exclusions(source.path)
                if theirs.beyond(source.lists):
                    kept = kept_versions(theirs.folder)
                    then = next((each for each in kept if each.manifest.fingerprint == source.fingerprint), None)
                    yield theirs.erased(version, source, then)
                elif source.lists and not storage.stat(theirs.folder.at(MANIFEST)):
                    self.gone.append(source.path)
        own = None
        with self._reaching(folder.root):
            own = self._exclusions(folder.root)
        if own and own.is_newer_than(manifest):
            yield own.erased(version, _as_upstream(folder, manifest), version)

    @contextlib.contextmanager
    def _reaching(self, root: str) -> Iterator[None]:
        """A reader of a dataset may have no access to its sources."""
        try:
            yield
        except TokcoreError as error:
            self.unreachable[root] = str(error)


def _shards_for(version: Version, erased: Erased) -> Iterable[Shard]:
    """Those that can hold the records."""
    folder, manifest, _ = version
    if erased.searched is version:
        return erased.shards
    paths = files_written_from(folder, manifest, {*erased.lines, *erased.unknown})
    return (shard for shard in manifest.shards if paths is None or shard.path in paths)


def _first_held(version: Version, erased: Erased) -> Stain | None:
    """A record that is certainly excluded, or else a file whose records may be."""
    if not erased:
        return None
    lines = {name: np.concatenate(parts) for name, parts in erased.lines.items()}
    wanted, doubt = pa.array({*lines, *erased.unknown}, pa.string()), None
    for shard in _shards_for(version, erased):
        for origins in reader_of(version.folder, version.manifest, shard).all_origins():
            if origins is None:
                return Stain(erased.excluder, "its shards, which name no origins,", None)
            for name, held in _by_source(origins.filter(pc.is_in(origins["source"], wanted))):
                if name in lines and len(both := np.intersect1d(held, lines[name])):
                    return Stain(erased.excluder, name.removeprefix(erased.prefix), int(both[0]))
                if name in erased.unknown:
                    doubt = doubt or Stain(erased.excluder, name.removeprefix(erased.prefix), None)
        if doubt and not lines:
            break
    return doubt


def _first_quoted(version: Version, erased: Erased) -> Stain | None:
    """A log or a list of drops that may quote an excluded record."""
    manifest = version.manifest
    # No step has seen a rejected record, so any may be a listed person's.
    if manifest.rejected_log and not hides_rejects(steps_in(manifest.options)):
        return Stain(erased.excluder, manifest.rejected_log.path, None, is_only_quoted=True)
    if manifest.export and erased:
        for path, name, lines in _dropped_lines(version, lambda reason: reason.partition(":")[0] in _QUOTING_REASONS):
            if erased.may_hold(name, lines):
                return Stain(erased.excluder, path, None, is_only_quoted=True)
    return None


def newer_list(folder: Folder, manifest: Manifest) -> str | None:
    """The path of a dataset whose list may name any record that this version read, even one that it dropped."""
    for each in upstream_through(folder, manifest, ""):
        with contextlib.suppress(TokcoreError):
            if Exclusions(each.path).beyond(each.lists):
                return each.path
    return None


def stained_versions(folder: Folder) -> list[int]:
    """The kept versions that hold excluded records, or may."""
    stains, newest = Stains(), open_in(folder).manifest
    if not (newest.export or newest.upstream or _origin_of(folder.root) or folder.read_if_there(EXCLUSIONS)):
        return []  # This spares most nights the reading of every kept manifest.
    return [each.number for each in kept_versions(folder) if stains.of(each)]


def cure_for(version: Version, stain: Stain) -> str:
    """How to get a version that lacks the records."""
    root = version.folder.root
    if _origin_of(root):
        return f"Delete {root}, and check out a newer version"
    if version.number != open_in(version.folder).number:
        return f"Use a version that tokcore versions list does not mark, and see tokcore versions gc {root} --excluded"
    again = "Run its export again, without --append" if version.manifest.export else "Run its job again"
    direct = {each.path for each in version.manifest.by_input}
    if stain.excluder not in (root, *direct):
        again += ", once the datasets that lie between the two are made again"
    return f"{again}. Then tokcore versions gc {root} --excluded clears its older versions"


def require_unstained(version: Version, consequence: str, restores: bool = False) -> None:
    """Call it before anything new is made of a version.

    A command that `restores` the version keeps its logs too. Then a quote is refused, and so is a list out of reach.
    """
    stains = Stains()
    stain = stains.of(version)
    for path, why in stains.unreachable.items():
        if restores or (path == version.folder.root and not _origin_of(path)):
            raise DatasetError(f"Cannot check what {path} has since excluded. {consequence}. {why}")
    if stain and (restores or not stain.is_only_quoted):
        cure = cure_for(version, stain)
        raise Stained(f"Version {version.number} of {version.folder.root} {stain}. {consequence}. {cure}.")
