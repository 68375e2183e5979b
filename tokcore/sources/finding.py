"""From the files, folders and globs that a user gives to an ordered list of input files."""

import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tokcore import storage
from tokcore.core.errors import InputError, cause_of
from tokcore.core.units import InputFile
from tokcore.shards.folder import PRIVATE
from tokcore.sources.hub_splits import refuse_mixed_splits, refuse_partial_splits
from tokcore.sources.non_data import refuse_non_data
from tokcore.sources.saved_datasets import not_of_the_dataset
from tokcore.storage import hub, web

_MARKERS = re.compile(
    r"\..*|.*\.crc|.*_\$folder\$|Thumbs\.db|desktop\.ini|__MACOSX|_SUCCESS|_temporary|_(common_)?metadata"
    r"|_(started|committed)_.*",
    re.DOTALL,
)


class FoundInputs(NamedTuple):
    files: list[InputFile]
    skipped: list[str]  # Hidden and marker files, and those in a saved dataset that are not its data.


class _Found(NamedTuple):
    path: str
    root: str  # The folder that its name is relative to.
    stat: storage.Stat


def find_files(inputs: Iterable[str], output: str | None = None) -> FoundInputs:
    """In the order of `inputs`, and sorted within each. A file is listed once, and `output` is never entered."""
    listing = FoundInputs([], [])
    seen: set[str] = set()
    names: set[str] = set()
    patterns = {storage.absolute(given): given for given in inputs}
    commits = _commits_for(patterns)
    named = {hub.at_commit(pattern, commits.get(pattern)) for pattern in patterns}
    for pattern, given in patterns.items():
        search = _WebSearch if web.is_web(pattern) else _RemoteSearch if storage.is_remote(pattern) else _LocalSearch
        commit = commits.get(pattern)
        matches = search(output, listing.skipped).matches(hub.at_commit(pattern, commit))
        found = sorted(matches, key=lambda each: each.path)
        if not found:
            raise InputError(f"No input files at {given}. Check the path; hidden files and --output do not count.")
        if unknown := next((each.path for each in found if not each.stat.version), None):
            raise InputError(
                f"The store of {unknown} does not say when a file changes, so a rerun could miss that. "
                "Copy the input to a disk, S3 or GCS."
            )
        left_out = set() if web.is_web(pattern) else not_of_the_dataset([each.path for each in found], named)
        listing.skipped.extend(each.path for each in found if each.path in left_out)
        found = [_as_given(each, pattern, commit) for each in found if each.path not in left_out]
        refuse_non_data(pattern, [each.path for each in found], patterns)
        below_root = [each.path[len(each.root) + 1 :] for each in found]
        refuse_partial_splits(pattern, below_root)
        if output:  # A vocabulary or a list of benchmarks may well cover all the splits.
            refuse_mixed_splits(pattern, below_root)
        for each in found:
            target = storage.link_target(each.path)
            if (identity := target or each.path) not in seen:
                seen.add(identity)
                more = target, commit, each.stat.etag, each.stat.encoding
                listing.files.append(InputFile(_unique_name(each, names), each.path, *each.stat, *more))
    return listing


def _commits_for(patterns: Iterable[str]) -> dict[str, str]:
    """For those on the Hub. Patterns in one branch share a commit."""
    latest: dict[hub.Repository, str] = {}
    commits = {}
    for pattern in patterns:
        if parts := hub.split_url(pattern):
            repository = parts[0]._replace(revision=parts[0].revision or "main")
            commits[pattern] = latest[repository] = latest.get(repository) or hub.latest_commit(parts[0], pattern)
    return commits


def _as_given(found: _Found, pattern: str, commit: str | None) -> _Found:
    """Without the commit in its path, which would make every file a new one after any push."""
    if not (commit and (parts := hub.split_url(pattern))):
        return found
    given, cut = pattern.removesuffix(parts[1]), len(parts[0].url_at(commit))
    return _Found(given + found.path[cut:], given + found.root[cut:], found.stat)


def _unique_name(found: _Found, taken: set[str]) -> str:
    """The path below its root. If that is taken, folders above the root are put before it until it is free."""
    path, _, query = found.path.partition("?") if web.is_web(found.path) else (found.path, "", "")
    parts = path.replace(os.sep, "/").split("/")
    depth = path[len(found.root) :].replace(os.sep, "/").strip("/").count("/") + 1
    if query:
        parts.insert(-1, query)  # The name must end in the file's suffix, which tells its format.
    while (name := "/".join(parts[-depth:])) in taken and depth < len(parts):
        depth += 1
    taken.add(name)
    return name


class _Search:
    def __init__(self, output: str | None, skipped: list[str]) -> None:
        self.output, self.skipped = output, skipped

    def is_skipped(self, path: str, names: Iterable[str]) -> bool:
        if any(_MARKERS.fullmatch(name) for name in names):
            self.skipped.append(path)
            return True
        return False


class _LocalSearch(_Search):
    def matches(self, pattern: str) -> Iterator[_Found]:
        # A name such as x[1].txt is taken as it is, if it exists. So are the leading folders of a glob.
        root = pattern
        while not os.path.lexists(root):
            root = os.path.dirname(root)
        if root == pattern:
            yield from self._visit(pattern, pattern if os.path.isdir(pattern) else os.path.dirname(pattern), ())
            return
        for match in glob.iglob(os.path.relpath(pattern, root), root_dir=root, recursive=True):
            path = os.path.join(root, match)
            if not self.is_skipped(path, [name for name in match.split(os.sep) if not name.startswith(".")]):
                yield from self._visit(os.path.normpath(path), root, ())

    def _is_output(self, path: str) -> bool:
        if self.output is None or storage.is_remote(self.output):
            return False
        return (os.path.realpath(path) + os.sep).startswith(os.path.realpath(self.output) + os.sep)

    def _visit(self, path: str, root: str, above: tuple[str, ...]) -> Iterator[_Found]:
        try:
            path.encode()
            found = os.stat(path)
            is_folder = stat.S_ISDIR(found.st_mode)
            if (is_folder or not above or os.path.islink(path)) and self._is_output(path):
                return
            names = os.listdir(path) if is_folder else []
        except UnicodeEncodeError:
            raise InputError(f"The name {path!a} is not UTF-8. Rename the file.") from None
        except FileNotFoundError:
            raise InputError(f"{path} is a broken link. Mend it, or remove it.") from None
        except OSError as error:
            raise InputError(f"Cannot read {path}: {cause_of(error)}. Check its permissions.") from None
        if stat.S_ISREG(found.st_mode):
            yield _Found(path, root, storage.Stat(found.st_size, str(found.st_mtime_ns)))
        elif not is_folder:
            raise InputError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file first.")
        elif PRIVATE in names:
            raise InputError(f"{path} is a tokcore dataset, not text. Move it out of the input, or narrow --input.")
        elif (real := os.path.realpath(path)) not in above:  # A link may lead back to a folder above.
            for name in names:
                if not self.is_skipped(child := os.path.join(path, name), [name]):
                    yield from self._visit(child, root, (*above, real))


class _WebSearch(_Search):
    def matches(self, pattern: str) -> Iterator[_Found]:
        path = pattern.partition("?")[0]
        if "*" in path:
            raise InputError(f"{pattern} is a glob, but a web server cannot be listed. Give --input each file's URL.")
        if found := storage.stat(pattern):
            yield _Found(pattern, path.rpartition("/")[0], found)


class _RemoteSearch(_Search):
    def matches(self, pattern: str) -> Iterator[_Found]:
        from fsspec.utils import glob_translate

        if found := storage.stat(pattern):
            yield _Found(pattern, pattern.rpartition("/")[0], found)
            return
        root, matcher = pattern, None
        files = {} if "*" in pattern else storage.list_files(root)
        if not files and (magic := re.search(r"[*?[]", pattern)):
            root, _, prefix = pattern[: magic.start()].rpartition("/")
            files = dict(storage.iter_objects(root, prefix))
            matcher = re.compile(glob_translate(pattern[len(root) + 1 :]))
        for name, found in files.items():
            path, parts = f"{root}/{name}", name.split("/")
            # A glob that matches a folder takes what is in it.
            wanted = matcher is None or any(matcher.match("/".join(parts[: i + 1])) for i in range(len(parts)))
            if wanted and not path.startswith(f"{self.output}/") and not self.is_skipped(path, parts):
                yield _Found(path, root, found)
