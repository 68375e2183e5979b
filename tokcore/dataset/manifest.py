"""manifest.json, which alone says what a dataset is, and the ways to open what it describes."""

import hashlib
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from typing import Any

import msgspec
from msgspec.structs import replace

from tokcore import storage
from tokcore.core.columns import PART, TAGS
from tokcore.core.counts import Counts
from tokcore.core.errors import DatasetError, UsageError, cause_of
from tokcore.core.options import Group, pick
from tokcore.core.schema import Schema
from tokcore.core.units import InputFile
from tokcore.dataset.drop_lists import DropList
from tokcore.dataset.pages import Paged, Pages
from tokcore.encoders.encoder import FramedEncoder
from tokcore.encoders.options import EncodeOptions
from tokcore.encoders.spec import TokenizerFile, TokenizerRecord, TokenizerSpec
from tokcore.shards import shard_format
from tokcore.shards.folder import Folder, Shard, StoredFile, lasting_path, require_inside
from tokcore.shards.reader import Contents, ShardReader

# The format's versions. The third, paged or not, is for records that have tags, or no `input_ids`.
ONE_FILE, PAGED, ANY_RECORDS = 1, 2, 3
TEXT_DTYPE = "uint8"  # Of a dataset without tokens, whose bytes are counted in their place.
MANIFEST = "manifest.json"


class CountedFile(InputFile, frozen=True, gc=False, omit_defaults=True):
    """An input file, and what the dataset got from it. An older dataset may lack the figures."""

    records: int | None = None  # Written.
    tokens: int | None = None

    @classmethod
    def of(cls, file: InputFile, figures: Sequence[int | None] = ()) -> "CountedFile":
        records, tokens = figures or (None, None)
        known = file.name, file.path, file.size, file.version, file.target, file.commit
        return cls(*known, content=file.content, shard=file.shard, records=records, tokens=tokens)


class InputTotal(msgspec.Struct, frozen=True):
    """Consecutive files: those of one --input, or of one dataset that was exported."""

    path: str
    files: int
    records: int | None
    tokens: int | None


def totals_of(files: Sequence[CountedFile], given: Iterable[tuple[str, int]]) -> list[InputTotal]:
    """`given` has each path with its number of files."""
    remaining = iter(files)
    return [_total(path, list(islice(remaining, count))) for path, count in given]


def joined_totals(paths: Sequence[str], parts: Iterable[InputTotal]) -> list[InputTotal]:
    """One total for each path, from totals of some of its files."""
    by_path: dict[str, list[InputTotal]] = {path: [] for path in paths}
    for part in parts:
        by_path[part.path].append(part)
    return [replace(_total(path, own), files=sum(each.files for each in own)) for path, own in by_path.items()]


def totals_by_folder(files: Sequence[CountedFile]) -> list[InputTotal]:
    """For a dataset that does not record which paths were given."""

    def folder_of(file: CountedFile) -> str:
        return posixpath.dirname(file.path)

    return [_total(folder, list(inside)) for folder, inside in groupby(sorted(files, key=folder_of), folder_of)]


def _total(path: str, files: Sequence[CountedFile | InputTotal]) -> InputTotal:
    if any(file.records is None for file in files):
        return InputTotal(path, len(files), None, None)
    return InputTotal(path, len(files), sum(f.records or 0 for f in files), sum(f.tokens or 0 for f in files))


# The lists that grow with the dataset, each with the type of its entries.
LISTS: dict[str, type] = {"other_files": StoredFile, "drop_lists": DropList, "inputs": CountedFile, "shards": Shard}


def files_in(name: str, entries: Iterable[Any]) -> Iterable[StoredFile]:
    """The dataset's files that these entries of the list `name` stand for."""
    if name == "shards":
        return (file for shard in entries for file in shard.files)
    if name == "drop_lists":
        return (each.file for each in entries)
    return entries if name == "other_files" else ()


class ListUse(msgspec.Struct, frozen=True):
    """How many of the distinct ids in an `exclude` step's list were found in a record."""

    field: str
    listed: int
    matched: int


class Upstream(msgspec.Struct, frozen=True):
    """A run's dataset whose records this one took, directly or not. A later `exclude` list of that counts here too."""

    path: str
    prefix: str  # What the names of its files begin with here.
    fingerprint: str
    lists: list[tuple[str, str]]  # Each `exclude` step's field, and the SHA-256 of the list that it had.
    excluded: int  # The records that they dropped.


class Settings(msgspec.Struct, frozen=True):
    """The recorded options that matter after a dataset is made. An export has only those that its sources share."""

    eos: bool = False
    no_special_tokens: bool = False
    add_prefix_space: bool = False
    parse_special_tokens: bool = False
    max_length: int | None = None
    max_target_length: int | None = None
    target_field: str | None = None
    label_field: str | None = None
    word_label_field: str | None = None
    label_names: list[str] = []
    field_types: dict[str, str] = {}
    chat_field: str | None = None
    chat_template: dict[str, str] = {}
    train_on: str | None = None
    split: dict[str, float] = {}
    split_by: str | None = None
    edited: bool | None = None  # Whether a transform of a user's pipeline changed the records, if that is known.


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """Where there are `pages`, each of `LISTS` is a `Paged`, and going through it reads files."""

    format_version: int = ONE_FILE
    made_by: str  # "run", "export", or "pipeline" for a user's own.
    fingerprint: str  # Of the definition and all the input: equal fingerprints mean equal datasets.
    format: str
    dtype: str
    width: int
    tokenizer: TokenizerRecord | None  # With none, each figure that is called `tokens` counts bytes of text.
    schema: Schema | None = None  # An older dataset has none, so ask `schema_of`.
    options: dict[str, Any]
    counts: Counts
    excluded: list[ListUse] | msgspec.UnsetType = msgspec.UNSET
    upstream: list[Upstream] | msgspec.UnsetType = msgspec.UNSET
    export: dict[str, Any] | None = None
    receipts: StoredFile | None = None
    rejected_log: StoredFile | None = None
    fixed_names: dict[str, StoredFile] = {}  # Files that a commit also puts under these names. See `fixed_names`.
    other_files: Sequence[StoredFile] = []
    drop_lists: Sequence[DropList] = []
    by_input: list[InputTotal] = []
    inputs: Sequence[CountedFile]
    shards: Sequence[Shard]
    pages: Pages | None = None

    def __post_init__(self) -> None:
        for file in self.tokenizer.spec.files.values() if self.tokenizer else ():
            require_inside(file.path)
        for name in self.fixed_names:
            require_inside(name)

    def recorded(self, group: type[Group]) -> Group:
        """One group of the options that the dataset was made with."""
        return pick(group, self.options)

    @property
    def settings(self) -> Settings:
        return msgspec.convert({name: value for name, value in self.options.items() if value is not None}, Settings)

    @property
    def unit(self) -> str:
        """What its lengths are counted in."""
        return "token" if self.tokenizer else "byte"

    @property
    def own_tokenizer(self) -> TokenizerRecord:
        """For whatever needs tokens."""
        if self.tokenizer is None:
            raise UsageError("That needs tokens, and the dataset holds text. Give it to tokcore run as --input first.")
        return self.tokenizer

    @property
    def contents(self) -> Contents:
        return Contents(self.schema, self.dtype, self.width)

    def class_name(self, label: str) -> str:
        """A key of `counts.classes`, with the name that --label-names gave it."""
        names = self.settings.label_names
        return f"{label} ({names[int(label)]})" if names else label

    def with_pages(self, folder: Folder, pages: Pages) -> "Manifest":
        lists: dict[str, Any] = {name: Paged(folder, getattr(pages, name), kind) for name, kind in LISTS.items()}
        version = max(self.format_version, PAGED)
        return replace(self, format_version=version, pages=pages, receipts=None, **lists)

    @property
    def receipt_files(self) -> list[StoredFile]:
        return self.pages.receipts if self.pages else [self.receipts] if self.receipts else []

    @property
    def with_fixed_names(self) -> dict[str, StoredFile]:
        """`fixed_names`. An older dataset has none, and lists such files under those very names."""
        if self.fixed_names or not shard_format(self.format).fixed_name:
            return self.fixed_names
        files = chain(self.other_files, (shard.files[0] for shard in self.shards))
        return {file.path: file for file in files if lasting_path(file) != file.path}

    def files_outside_lists(self) -> Iterator[StoredFile]:
        """Those that have a key of their own, and are in none of the `LISTS`."""
        yield from filter(None, (self.receipts, self.rejected_log))
        shards = {shard.path for shard in self.shards} if shard_format(self.format).fixed_name else set()
        yield from (file for file in self.fixed_names.values() if file.path not in shards)

    def files(self) -> Iterator[StoredFile]:
        """Every file of the dataset. The pages come first."""
        if self.pages:
            yield from self.pages.files()
        yield from self.files_outside_lists()
        for name in LISTS:
            yield from files_in(name, getattr(self, name))

    @property
    def splits(self) -> dict[str, Sequence[Shard]]:
        """`train` first. A split that was asked for is there even if no record fell into it."""
        splits: dict[str, list[Shard]] = {name: [] for name in ("train", *self.settings.split)}
        if isinstance(paged := self.shards, Paged):
            names = dict.fromkeys([*splits, *(name for page in paged.pages for name in page.splits)])
            return {name: Paged(paged.folder, paged.pages, Shard, name) for name in names}
        for shard in self.shards:
            splits.setdefault(shard.split, []).append(shard)
        return dict(splits)

    def require_split(self, name: str, of: str) -> None:
        """`of` is what the user calls the dataset."""
        if name not in (names := self.splits):
            raise UsageError(f"{of} has no split {name!r}. It has {', '.join(names)}.")

    @property
    def packed_to(self) -> int | None:
        """The length of a row, if the records are rows of packed documents."""
        return self.export["options"]["pack"] if self.export else None


def format_version_of(schema: Schema | None) -> int:
    """The oldest that can describe such records, so that as many releases as possible can read them."""
    is_old = schema is None or (schema.sequences and {PART, TAGS}.isdisjoint(schema.main.names))
    return ONE_FILE if is_old else ANY_RECORDS


class _Version(msgspec.Struct):
    format_version: int
    pages: Any = None


def manifest_json(folder: Folder) -> bytes | None:
    return storage.read_bytes(folder.at(MANIFEST)) if storage.stat(folder.at(MANIFEST)) else None


def digest_of(data: bytes) -> str:
    """What a commit and the history know a manifest by."""
    return hashlib.sha256(data).hexdigest()


def manifest_digest(folder: Folder) -> str | None:
    """That of manifest.json, or None if the folder holds no dataset."""
    try:
        return digest_of(storage.read_bytes(folder.at(MANIFEST)))
    except FileNotFoundError:
        return None


def read_if_intact(folder: Folder, path: str, sha256: str) -> bytes | None:
    """None if the file is gone or damaged."""
    try:
        data = folder.reach(path, storage.read_bytes)
    except FileNotFoundError:
        return None
    return data if digest_of(data) == sha256 else None


def find_manifest(folder: Folder) -> Manifest | None:
    """The published one, for a job that holds the folder. A reader uses `open_version`."""
    data = manifest_json(folder)
    return None if data is None else parse_manifest(folder, data)


def parse_manifest(folder: Folder, data: bytes) -> Manifest:
    path = folder.at(MANIFEST)
    try:
        head = msgspec.json.decode(data, type=_Version)
        if (version := head.format_version) > ANY_RECORDS:
            raise DatasetError(
                f"{path} has format version {version}, newer than this tokcore's {ANY_RECORDS}. Upgrade tokcore."
            )
        return _paged(folder, data) if version == PAGED or head.pages else msgspec.json.decode(data, type=Manifest)
    except ValueError as error:
        raise DatasetError(
            f"{path} is damaged, or not tokcore's: {cause_of(error)}. "
            "If tokcore wrote this folder, delete that file and run the job again."
        ) from error


def _paged(folder: Folder, data: bytes) -> Manifest:
    manifest = msgspec.convert(msgspec.json.decode(data) | {name: [] for name in LISTS}, Manifest)
    if manifest.pages is None:
        raise ValueError("it has no pages")
    return manifest.with_pages(folder, manifest.pages)


def read_manifest(folder: Folder) -> Manifest:
    if manifest := find_manifest(folder):
        return manifest
    raise no_dataset(folder)


def no_dataset(folder: Folder) -> DatasetError:
    cure = "Give the --output of a run, or a folder inside that of a recipe, such as its export"
    return DatasetError(f"{folder.root} holds no finished dataset: it has no {MANIFEST}. {cure}.")


def reader_of(folder: Folder, manifest: Manifest, shard: Shard) -> ShardReader:
    return shard_format(manifest.format).reader(folder, shard, manifest.contents)


def schema_of(folder: Folder, manifest: Manifest) -> Schema:
    """The manifest's. For a dataset that has none there, it is derived from the first record."""
    if manifest.schema:
        return manifest.schema
    first = reader_of(folder, manifest, manifest.shards[0]).read(0, 1)
    return Schema.of_records(first, has_label=bool(manifest.settings.label_field))


def own_spec(folder: Folder, manifest: Manifest) -> TokenizerSpec:
    """It points at the dataset's copy of the tokenizer's files, where they are just now."""
    spec = manifest.own_tokenizer.spec
    files = {role: TokenizerFile(folder.locate(file.path), file.sha256) for role, file in spec.files.items()}
    return replace(spec, files=files)


def own_encoder(folder: Folder, manifest: Manifest) -> FramedEncoder:
    # An export of sources that were padded to different lengths has `pad` with no length.
    options = manifest.options if manifest.settings.max_length else manifest.options | {"pad": False}
    return FramedEncoder(own_spec(folder, manifest), pick(EncodeOptions, options))
