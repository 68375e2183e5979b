"""A dataset of text as an input: exactly the shards of one version, whose records keep their first file and line."""

import contextlib
import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.columns import LABEL, LENGTH, LINE, NO_LOSS, SOURCE
from tokcore.core.errors import DatasetError, InputError, TokcoreError, UsageError, cause_of
from tokcore.core.ragged import Ragged, even_runs, offsets_of, places_in_rows
from tokcore.core.schema import Field, Schema, stored_type
from tokcore.core.units import InputFile, TextShard
from tokcore.dataset.first_files import first_files
from tokcore.dataset.lease import LOCK
from tokcore.dataset.manifest import TEXT_DTYPE, CountedFile
from tokcore.dataset.versions import NAME, PinnedFolder, Version, kept_versions, open_version
from tokcore.shards import shard_format
from tokcore.shards.folder import PRIVATE, Folder, Shard, StoredFile
from tokcore.shards.reader import Contents, ShardReader
from tokcore.sources.batch import Batch, Unreadable
from tokcore.sources.fields import Fields
from tokcore.sources.formats.columnar import Columns
from tokcore.sources.options import ReadOptions
from tokcore.sources.values import MULTI_HOT
from tokcore.storage import hub, web

_TEXT = ReadOptions().text_field
# The option that reads each of TRL's columns.
_OPTION_FOR = {"messages": "chat_field"} | {
    name: f"{name}_field" for name in ("prompt", "completion", "chosen", "rejected")
}
_RECORD_BYTES = 64  # What a record weighs in a batch beside its text.


class TextDataset(NamedTuple):
    given: str  # As an absolute path, with any @N.
    version: Version
    prefix: str  # Keeps the names of its first files apart from those of the other inputs.

    @property
    def has_splits(self) -> bool:
        return len(self.version.manifest.splits) > 1

    @property
    def reading(self) -> dict[str, Any]:
        """The options that read its records, if they are messages, prompts or tagged words."""
        manifest = self.version.manifest
        assert manifest.schema
        columns = [each.name for each in manifest.schema.fields if each.is_content]
        if manifest.settings.word_label_field:
            return dict(zip(("text_field", "word_label_field"), columns, strict=True))
        options = {_OPTION_FOR[name]: name for name in columns if name in _OPTION_FOR}
        return options | ({"label_field": LABEL} if "completion" in manifest.schema.parts else {})

    def first_files(self) -> Iterator[CountedFile]:
        for file in first_files(*self.version[:2]):
            yield msgspec.structs.replace(file, name=self.prefix + file.name, records=None, tokens=None)

    def shards(self) -> Iterator[InputFile]:
        folder, manifest, _ = self.version
        assert manifest.schema
        types, has_splits = tuple(manifest.schema.value_types.items()), self.has_splits
        classes, tags = tuple(manifest.settings.label_names), self.reading.get("word_label_field")
        for shard in manifest.shards:
            assert shard.sidecar
            about = TextShard(
                path=shard.path,
                format=manifest.format,
                records=shard.records,
                types=types,
                sidecar=msgspec.structs.astuple(shard.sidecar),
                line_offset=shard.line_offset,
                classes=classes,
                tags=tags,
                split=shard.split if has_splits else None,
                prefix=self.prefix,
            )
            name, sha256 = self.prefix + posixpath.basename(shard.path), shard.sha256
            yield InputFile(name, folder.at(shard.path), shard.bytes, sha256, content=sha256, shard=about)


def dataset_at(pattern: str, output: str | None, names: set[str]) -> TextDataset | None:
    """None unless the --input `pattern` is a dataset. The `names` that are taken gain those of its first files."""
    folder, _, version = pattern.rpartition("@")
    if not (_is_dataset(pattern) or (folder and NAME.fullmatch(version) and _is_dataset(folder))):
        return None
    opened = open_version(pattern)
    _require_readable(opened, output)
    own = [file.name for file in first_files(*opened[:2])]
    prefix = ""
    while any(prefix + name in names for name in own):
        prefix = f"{posixpath.basename(opened.folder.root)}/{prefix}"
    names.update(prefix + name for name in own)
    return TextDataset(pattern, opened, prefix)


def datasets_behind(files: Iterable[InputFile]) -> Iterator[tuple[str, str, Version | None]]:
    """For shards that were read: each dataset's folder, prefix, and the version that has them or else the newest."""
    shards: dict[tuple[str, str], set[str]] = {}
    for file in files:
        if file.shard:
            root = file.path.removesuffix(f"/{file.shard.path}")
            shards.setdefault((root, file.shard.prefix), set()).add(file.shard.path)
    for (root, prefix), paths in shards.items():
        found = None
        with contextlib.suppress(TokcoreError):
            *_, newest = versions = list(kept_versions(Folder(root)))
            found = next((v for v in versions[::-1] if {each.path for each in v.manifest.shards} == paths), newest)
        yield root, prefix, found


def _is_dataset(path: str) -> bool:
    if not storage.is_remote(path):
        return os.path.isdir(os.path.join(path, PRIVATE))
    return not (web.is_web(path) or hub.split_url(path) or "*" in path) and bool(storage.stat(f"{path}/{LOCK}"))


def _require_readable(version: Version, output: str | None) -> None:
    folder, manifest, _ = version
    if manifest.tokenizer:
        raise UsageError(
            f"{folder.root} is a dataset of tokens, and --input takes text. Give the files that it was made from, or "
            "a dataset that was made with --tokenizer none. To shuffle, mix or pack its tokens, use tokcore export."
        )
    if output and version.covers(output):
        raise UsageError(f"--output would write into {folder.root}, which is an input. Give another folder.")


def settle_datasets(files: Sequence[InputFile], datasets: Sequence[TextDataset], options: ReadOptions) -> ReadOptions:
    """The options, with what follows from the datasets among the inputs."""
    if not (options.reads_conversations or options.word_label_field or options.text_template):
        options = _for_their_kind(datasets, options) if options.text_field == _TEXT else options
    if all(file.shard for file in files):  # No other file would show that --text-field is misspelt.
        for each in datasets:
            _require_text_field(each, options.text_field)
    if (options.label_field != LABEL and not options.word_label_field) or options.label_names or options.label_type:
        return options
    classes = {file.shard.classes for file in files if file.shard}
    if len(classes) > 1:
        raise UsageError("The datasets in --input number their classes differently. List them all with --label-names.")
    return msgspec.structs.replace(options, label_names=next(iter(classes), ()))


def _for_their_kind(datasets: Sequence[TextDataset], options: ReadOptions) -> ReadOptions:
    if not any(each.reading for each in datasets):
        return options
    first = datasets[0]
    for other in (each for each in datasets if each.reading != first.reading):
        raise UsageError(f"{first.given} and {other.given} hold different kinds of record. Give each a run of its own.")
    options = ReadOptions(**msgspec.structs.asdict(options) | first.reading)
    # A kept field such as `history` is in the messages already.
    schemas = filter(None, (each.version.manifest.schema for each in datasets))
    kept = {field.name for schema in schemas for field in schema.fields if not field.is_content}
    ignored = sorted(kept.intersection(options.fields_beside.values()))
    return msgspec.structs.replace(options, ignore_field=(*options.ignore_field, *ignored))


def _require_text_field(dataset: TextDataset, name: str) -> None:
    folder, manifest, _ = dataset.version
    assert manifest.schema
    columns = list(manifest.schema.value_types)
    if _stands_for_text(name, columns) and name != manifest.options.get("text_field"):
        raise UsageError(f"{folder.root} has no field {name!r}; it has {', '.join(columns)}. Check --text-field.")


def _stands_for_text(name: str, columns: list[str]) -> bool:
    """Whatever the files beside it call their text, or the files that it was made from did, a dataset has `text`."""
    return _TEXT in columns and name not in columns and name.partition(".")[0] not in columns


def read_shard(
    file: InputFile, span: range, options: ReadOptions, fields: Fields, size: int
) -> Iterator[tuple[Batch, int]]:
    """As `read_file`. A part of the file's bytes stands for the same part of its records."""
    assert file.shard
    folder = PinnedFolder(file.path.removesuffix(f"/{file.shard.path}"))
    try:
        reader = _open(folder, file, file.shard)
        for batch, row in _batches(reader, file.shard, span, options, fields, size):
            yield batch, file.size * row // file.shard.records
        # Damage that got into the new dataset would verify as whole. This comes last, since a sample stops early.
        for each in () if span.start else reader.shard.files:
            if fault := folder.fault_of(each):
                raise DatasetError(f"{each.path}: {fault}")
    except Unreadable as error:
        raise InputError(f"{folder.root} {error}") from error
    except (DatasetError, FileNotFoundError, pa.ArrowException) as error:
        raise InputError(
            f"{file.path} is damaged or gone ({cause_of(error)}). Check that dataset with tokcore verify."
        ) from error


def _open(folder: PinnedFolder, file: InputFile, about: TextShard) -> ShardReader:
    sidecar = StoredFile(*about.sidecar)
    shard = Shard(
        about.path, "", about.records, 0, file.size, file.version, sidecar=sidecar, line_offset=about.line_offset
    )
    schema = Schema(fields=tuple(Field(*each) for each in about.types))
    return shard_format(about.format).reader(folder, shard, Contents(schema, TEXT_DTYPE, 1))


def _batches(
    reader: ShardReader, about: TextShard, span: range, options: ReadOptions, fields: Fields, size: int
) -> Iterator[tuple[Batch, int]]:
    """Each with the row after its last."""
    first, last = (about.records * edge // reader.shard.bytes for edge in (span.start, span.stop))
    if first == last:
        return
    types = {name: stored_type(kind) for name, kind in about.types}
    stored_as = {name: name for name in types}
    if _stands_for_text(options.text_field, list(types)):
        stored_as[options.text_field] = _TEXT
    # Ids go back to their classes' names, since --label-names may list those in another order, or be numbers.
    numbered = about.tags or LABEL
    has_classes = about.classes and options.label_names and numbered in (options.label_field, options.word_label_field)
    if has_classes:
        types[numbered] = pa.list_(pa.string()) if pa.types.is_list(types[numbered]) else pa.string()
    columns = Columns(pa.schema({name: types[stored] for name, stored in stored_as.items()}), fields)
    lengths = reader.read(first, last, [LENGTH])[LENGTH].to_numpy()
    for start, stop in even_runs(lengths + _RECORD_BYTES, size):
        rows = reader.read(first + start, first + stop, [SOURCE, LINE, *(stored_as[name] for name in columns.outer)])
        wanted = {name: rows[stored_as[name]] for name in columns.outer} | {LINE: rows[LINE]}
        if has_classes and numbered in wanted:
            wanted[numbered] = _by_name(wanted[numbered], about.classes)
        batch = columns.records(pa.record_batch(wanted), 0, options.max_record_bytes)
        yield _with_origins(batch, rows, about.prefix), first + stop


def _by_name(labels: pa.Array, classes: Sequence[str]) -> pa.Array:
    """A label's id, a list of tags, or a mark for each class, with the classes' names in their place."""
    if not pa.types.is_list(labels.type):
        return pa.array(classes).take(labels)
    rows = Ragged.from_arrow(labels)
    if labels.type == stored_type(MULTI_HOT):
        is_marked = rows.values > 0
        rows = Ragged(places_in_rows(rows.lengths)[is_marked], offsets_of(rows.sums(is_marked)))
    names = pa.array([*classes, str(NO_LOSS)]).take(np.where(rows.values == NO_LOSS, len(classes), rows.values))
    return pa.ListArray.from_arrays(rows.offsets.astype(np.int32), names)


def _with_origins(batch: Batch, rows: pa.RecordBatch, prefix: str) -> Batch:
    """The lines of `batch` are its records' places among `rows`."""
    sources = pc.binary_join_element_wise(prefix, rows[SOURCE].cast(pa.string()), "")
    rejects = [
        msgspec.structs.replace(each, file=sources[each.line].as_py(), line=rows[LINE][each.line].as_py())
        for each in batch.rejects
    ]
    if not batch.records:
        return batch._replace(rejects=rejects, lines=0)
    places = batch.records[LINE]
    records = batch.records.set_column(batch.records.schema.get_field_index(LINE), LINE, rows[LINE].take(places))
    return batch._replace(records=records, rejects=rejects, lines=0, sources=sources.take(places))
