"""From the files, folders and globs that a user gives to an ordered list of input files.

A folder often holds more than its owner means to read. So a README among the data, or a mix of a dataset's splits, is
refused, and hidden files and a saved dataset's metadata are skipped.
"""

import glob
import os
import re
import stat
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from posixpath import basename, dirname
from typing import NamedTuple

import msgspec

from tokcore import storage
from tokcore.core.errors import InputError, cause_of, plural
from tokcore.core.units import InputFile
from tokcore.shards.folder import PRIVATE
from tokcore.sources.detection import format_with_suffix
from tokcore.sources.stored import stamp_of
from tokcore.sources.streams import suffix_of
from tokcore.sources.text_datasets import TextDataset, dataset_at
from tokcore.storage import hub, web

_TRAIN, _HELD_OUT = "train|training", "test|testing|eval|evaluation|validation|valid|val|dev"
# On the Hub, a word anywhere in a path names a split. Elsewhere only the names that the Hub gives to shards count.
_ON_THE_HUB, _ELSEWHERE = r"(?<![a-z])({})(?![a-z])", r"(^|/)({})-\d{{5}}-of-\d{{5}}[^/]*$"
# Files that lie among data but are none.
_NON_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|(md5|sha\d+|check)sums?)(\.(txt|md|rst|cff|html))?"
    r"|(LICENSE|README)[-_.](?-i:[A-Z0-9.-]+)(\.(txt|md))?"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|datapackage|croissant|state|features)\.json",
    re.IGNORECASE,
)
_SIDE_SUFFIXES = {
    *("md", "rst", "html", "xml", "yaml", "yml", "toml", "ini", "cfg", "log", "py", "ipynb", "sh"),
    *("md5", "sha1", "sha256", "lock", "bak", "orig", "tmp", "part", "crdownload", "incomplete"),
}
_STATE, _INFO, _SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"
# Hidden files, and what Hadoop, Spark and desktops leave beside data.
_MARKERS = re.compile(
    r"\..*|.*\.crc|.*_\$folder\$|Thumbs\.db|desktop\.ini|__MACOSX|_SUCCESS|_temporary|_(common_)?metadata"
    r"|_(started|committed)_.*|lost\+found",
    re.DOTALL,
)


class FoundInputs(NamedTuple):
    files: list[InputFile]
    skipped: list[str]  # Hidden and marker files, and those in a saved dataset that are not its data.
    datasets: list[TextDataset]  # The inputs that are datasets of text. Their shards are among `files`.

    def without_versions(self, given: Iterable[str]) -> list[str]:
        """The inputs as they were `given`, but with each dataset's folder in place of any DIR@N."""
        folders = {each.given: each.version.folder.root for each in self.datasets}
        return [folders.get(storage.absolute(each), each) for each in given]


class _Found(NamedTuple):
    path: str
    below: str  # The end of the path: the part below the folder that was given, or below a glob's literal folders.
    stat: storage.Stat
    stamp: str | None = None


def find_files(inputs: Iterable[str], output: str | None = None) -> FoundInputs:
    """In the order of `inputs`, and sorted within each. A file is listed once, and `output` is never entered."""
    files: dict[str, InputFile] = {}  # By where they really are.
    datasets = []
    names: set[str] = set()
    search = _Search({storage.absolute(given): given for given in inputs}, output)
    for pattern in search.patterns:
        if dataset := dataset_at(pattern, output, names):
            datasets.append(dataset)
            for shard in dataset.shards():
                files.setdefault(shard.path, shard)
            continue
        commit = search.commits.get(pattern)
        for each in search.data_at(pattern):
            target = storage.link_target(each.path)
            if (real := target or each.path) not in files:
                size, version, encoding, checksum = each.stat
                name = _unique_name(each, names)
                files[real] = InputFile(name, each.path, size, version, target, commit, encoding, checksum, each.stamp)
    return FoundInputs(list(files.values()), search.skipped, datasets)


def _unique_name(found: _Found, taken: set[str]) -> str:
    """Its path `below`. If that is taken, the folders above are put before it until it is free."""
    path, _, query = found.path.partition("?") if web.is_web(found.path) else (found.path, "", "")
    parts = path.split("/")
    depth = found.below.strip("/").count("/") + 1
    if query:
        parts.insert(-1, query)  # The name must end in the file's suffix, which tells its format.
    while (name := "/".join(parts[-depth:])) in taken and depth < len(parts):
        depth += 1
    taken.add(name)
    return name


# Listing a disk, a web server or a store.


class _Search:
    """Finds the data files of each pattern. `patterns` has them as absolute paths, each with how it was given."""

    def __init__(self, patterns: dict[str, str], output: str | None) -> None:
        self.patterns, self._output, self.commits = patterns, output, _commits_for(patterns)
        self._pinned = {hub.at_commit(pattern, self.commits.get(pattern)) for pattern in patterns}
        self.skipped: list[str] = []

    def data_at(self, pattern: str) -> list[_Found]:
        """Sorted by path."""
        pinned = hub.at_commit(pattern, self.commits.get(pattern))
        matches = self._in_store(pinned) if storage.is_remote(pattern) else self._on_disk(pattern)
        found = sorted(matches, key=lambda each: each.path)
        if not found:
            raise InputError(
                f"No input files at {self.patterns[pattern]}. Check the path; hidden files and --output do not count."
            )
        if unknown := next((each.path for each in found if not each.stat.version), None):
            raise InputError(
                f"The store of {unknown} does not say when a file changes, so a rerun could miss that. "
                "Copy the input to a disk, S3 or GCS."
            )
        if web.is_web(pattern):  # It is one file, which the user has named.
            return found
        left_out = _not_of_the_dataset([each.path for each in found], self._pinned)
        self.skipped += [each.path for each in found if each.path in left_out]
        found = [each for each in found if each.path not in left_out]
        if pinned != pattern:  # With the commit in its path, every file would count as new after any push.
            found = [each._replace(path=hub.spelled_as(pattern, each.path)) for each in found]
        _refuse_non_data(pattern, [each.path for each in found], self.patterns)
        _refuse_partial_splits(pattern, [each.below for each in found])
        if self._output:  # A vocabulary or a list of benchmarks may well cover all the splits.
            _refuse_mixed_splits(pattern, [each.below for each in found])
        return found

    def _is_skipped(self, path: str, names: Iterable[str]) -> bool:
        if any(_MARKERS.fullmatch(name) for name in names):
            self.skipped.append(path)
            return True
        return False

    def _on_disk(self, pattern: str) -> Iterator[_Found]:
        # A name such as x[1].txt is taken as it is, if it exists. So are the leading folders of a glob.
        root = pattern
        while not os.path.lexists(root):
            root = os.path.dirname(root)
        if root == pattern:
            yield from self._visit(pattern, pattern if os.path.isdir(pattern) else os.path.dirname(pattern), ())
            return
        below = os.path.relpath(pattern, root)
        self._require_readable(root, below)
        for match in glob.iglob(below, root_dir=root, recursive=True):
            path, parts = os.path.join(root, match), match.split(os.sep)
            # A glob would also find a dataset's older shards there.
            if PRIVATE in parts and not self._is_output(path):
                raise _dataset_inside(os.path.normpath(os.path.join(root, *parts[: parts.index(PRIVATE)])))
            if not self._is_skipped(path, [name for name in parts if not name.startswith(".")]):
                yield from self._visit(os.path.normpath(path), root, ())

    def _require_readable(self, root: str, pattern: str) -> None:
        """Python's glob passes over a folder that it cannot read, as if that were empty."""
        parts = pattern.split(os.sep)
        above = (os.path.join(*parts[:depth], "") for depth in range(1, len(parts) + (parts[-1] == "**")))
        for folder in ["", *(each for some in above for each in glob.iglob(some, root_dir=root, recursive=True))]:
            path = os.path.normpath(os.path.join(root, folder))
            try:
                os.scandir(path).close()
            except PermissionError as error:
                if not _MARKERS.fullmatch(basename(path)) and not self._is_output(path):
                    raise InputError(f"Cannot read {path}: {cause_of(error)}. Check its permissions.") from None
            except OSError:  # It is a file, or it has gone.
                continue

    def _is_output(self, path: str) -> bool:
        if self._output is None or storage.is_remote(self._output):
            return False
        return (os.path.realpath(path) + os.sep).startswith(os.path.realpath(self._output) + os.sep)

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
            below = path.removeprefix(root).lstrip("/")
            yield _Found(path, below, storage.Stat(found.st_size, str(found.st_mtime_ns)), stamp_of(found))
        elif not is_folder:
            raise InputError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file first.")
        elif PRIVATE in names:
            raise _dataset_inside(path)
        elif (real := os.path.realpath(path)) not in above:  # A link may lead back to a folder above.
            for name in names:
                if not self._is_skipped(child := os.path.join(path, name), [name]):
                    yield from self._visit(child, root, (*above, real))

    def _in_store(self, pattern: str) -> Iterator[_Found]:
        is_web = web.is_web(pattern)
        if is_web and "*" in pattern.partition("?")[0]:
            raise InputError(f"{pattern} is a glob, but a web server cannot be listed. Give --input each file's URL.")
        if found := storage.stat(pattern):
            yield _Found(pattern, basename(pattern), found)
        elif not is_web:
            yield from self._listed(pattern)

    def _listed(self, pattern: str) -> Iterator[_Found]:
        from fsspec.utils import glob_translate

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
            if wanted and not path.startswith(f"{self._output}/") and not self._is_skipped(path, parts):
                if PRIVATE in parts:
                    raise _dataset_inside("/".join([root, *parts[: parts.index(PRIVATE)]]))
                yield _Found(path, name, found)


def _commits_for(patterns: Iterable[str]) -> dict[str, str]:
    """For those on the Hub. Patterns in one branch share a commit."""
    latest: dict[hub.Repository, str] = {}
    commits = {}
    for pattern in patterns:
        if parts := hub.split_url(pattern):
            repository = parts[0]._replace(revision=parts[0].revision or "main")
            commits[pattern] = latest[repository] = latest.get(repository) or hub.latest_commit(parts[0], pattern)
    return commits


def _dataset_inside(path: str) -> InputError:
    return InputError(
        f"{path} is a tokcore dataset, which is not read as a folder of files. Narrow --input so as to leave it out; "
        "or, if it holds text, give it as an --input of its own."
    )


# Guards on what one folder or glob gave.


def _refuse_non_data(pattern: str, paths: Sequence[str], named: Collection[str]) -> None:
    """`paths` are what one folder or glob gave. A file that the user `named` is data, whatever it is called.

    Scripts and Markdown are data too, README.md included, where no file is named as a data format.
    """
    suffixes = {path: suffix_of(path) for path in paths}
    non_data = {path for path in paths if _NON_DATA.fullmatch(basename(path))}
    others = [path for path in paths if path not in non_data]
    data = next((path for path in others if format_with_suffix(suffixes[path])), None)
    if data:
        non_data.update(path for path in others if suffixes[path] in _SIDE_SUFFIXES)
    elif any(suffixes[path] in _SIDE_SUFFIXES for path in others):
        return
    if odd := sorted(path for path in non_data if path not in named):
        more = ""
        if len(odd) > 1:
            more = f" (nor does {odd[1]})" if len(odd) == 2 else f" (nor do {plural(len(odd) - 1, 'more file')})"
        model = data or next(iter(others), None)
        example = f", such as '{_glob_for(pattern, model, odd)}'" if model else ""
        raise InputError(
            f"{odd[0]} does not look like data{more}. Narrow --input to the data files{example}; "
            "or, to tokenize it too, add its own path to --input."
        )


def _glob_for(pattern: str, model: str, odd: Sequence[str]) -> str:
    """A glob that takes files like `model`."""
    root = pattern if model.startswith(pattern + "/") else re.split(r"[*?[]", pattern)[0].rpartition("/")[0]
    name = basename(model)
    ending = re.search(r"\.[a-z0-9]+(\.(gz|bz2|xz|zstd?))?$", name, re.IGNORECASE)
    if ending and format_with_suffix(suffix_of(name)) and not any(path.endswith(ending[0]) for path in odd):
        return f"{root}/**/*{ending[0]}"
    return f"{root}/**/{re.split(r'(?<=.)[-_.0-9]', name)[0]}*"


def _refuse_mixed_splits(pattern: str, names: Sequence[str]) -> None:
    """Only the names of its files tell a Hub dataset's splits apart. `names` start from the folder that they share."""
    form = _ON_THE_HUB if hub.split_url(pattern) else _ELSEWHERE
    is_train, is_held_out = (re.compile(form.format(words)).search for words in (_TRAIN, _HELD_OUT))
    held_out = next((name for name in names if is_held_out(name) and not is_train(name)), None)
    if held_out and (train := next(filter(is_train, names), None)):
        raise InputError(
            f"{pattern} would mix a dataset's splits, such as {train} and {held_out}. Narrow --input to one split; "
            "or, to read several, give --input a glob for each."
        )


def _refuse_partial_splits(pattern: str, names: Sequence[str]) -> None:
    """The Hub's Parquet copy of a large dataset has only the beginning of each split."""
    parts = hub.split_url(pattern)
    is_copy = parts and parts[0].revision == "refs/convert/parquet" and "partial" not in parts[1]
    if is_copy and (name := next((each for each in names if re.search("(^|/)partial[-/]", each)), None)):
        raise InputError(
            f"{pattern} has only the beginning of the dataset: {name} is in a folder that the Hub calls partial. "
            "Read the dataset's own files; or, if the beginning will do, name that folder in --input."
        )


# The folders that Hugging Face's `datasets` writes with `save_to_disk`. Their state.json says which files are data.


class _DataFile(msgspec.Struct):
    filename: str


class _State(msgspec.Struct):
    files: list[_DataFile] = msgspec.field(name="_data_files")


def _not_of_the_dataset(paths: Sequence[str], named: Collection[str]) -> set[str]:
    """Those of one folder's or glob's `paths` that lie in a saved dataset, but are none of its data."""
    folders: dict[str, set[str]] = defaultdict(set)
    for path in paths:
        if path.endswith(".arrow") or basename(path) in (_STATE, _INFO):
            folders[dirname(path)].add(basename(path))
    left_out: set[str] = set()
    splits: dict[str, list[str]] = defaultdict(list)
    for folder, names in sorted(folders.items()):
        if (listed := _listed_in(folder, names)) is None:
            continue
        if _STATE in names and f"{folder}/{_STATE}" not in named:
            _require_all(folder, listed)
        # A file that is named by itself is data. Named beside the dataset's own, it came from a shell's `*`.
        beside_data = any(f"{folder}/{name}" in named for name in listed)
        left_out |= {path for name in names - listed if (path := f"{folder}/{name}") not in named or beside_data}
        splits[dirname(folder)].append(folder)
    for parent, inside in splits.items():
        if storage.stat(f"{parent}/{_SPLITS}"):
            if len(inside) > 1:
                raise InputError(
                    f"{parent} is a DatasetDict, and reading it whole would mix its splits "
                    f"({', '.join(map(basename, inside))}). Give --input the folder of each split that you want, "
                    f"such as {next((each for each in inside if basename(each) == 'train'), inside[0])}."
                )
            left_out.add(f"{parent}/{_SPLITS}")
    return left_out


def _listed_in(folder: str, names: Collection[str]) -> set[str] | None:
    """None unless the folder is a saved dataset."""
    path = f"{folder}/{_STATE}"
    if not storage.stat(path):
        return None
    try:
        return {each.filename for each in msgspec.json.decode(storage.read_bytes(path), type=_State).files}
    except ValueError as error:
        if any(name.endswith(".arrow") for name in names) and storage.stat(f"{folder}/{_INFO}"):
            raise InputError(f"{path} is damaged ({cause_of(error)}). Save or fetch the dataset again.") from None
        return None


def _require_all(folder: str, listed: Collection[str]) -> None:
    names = sorted(listed)
    stats = storage.for_each(folder, storage.stat, (f"{folder}/{name}" for name in names))
    for name, found in zip(names, stats, strict=True):
        if not found or not found.size:
            raise InputError(
                f"{folder}/{name} is {'empty' if found else 'missing'}, though {_STATE} lists it. "
                "Save or fetch the dataset again."
            )
