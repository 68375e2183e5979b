"""The datasets that an export reads, what joining asks of their records, and whether their ids mean the same."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.columns import INPUT, LENGTH, RECORDS_IN_PARTS, SOURCE, TAGS, TYPE_IDS, TokenSequence
from tokcore.core.errors import DatasetError, TokcoreError, UsageError
from tokcore.core.options import json_digest
from tokcore.core.ragged import Ragged, join_padded, whole_answers
from tokcore.core.schema import Schema
from tokcore.dataset.first_files import first_files
from tokcore.dataset.manifest import CountedFile, Manifest, own_encoder, own_spec, reader_of, schema_of
from tokcore.dataset.versions import open_in, open_version
from tokcore.encoders.encoder import engine_for
from tokcore.encoders.engine import Engine, Json, UnencodableText
from tokcore.encoders.hf_json import numbered_pieces
from tokcore.encoders.options import EncodeOptions
from tokcore.encoders.spelling import spellings
from tokcore.run.erasure import require_unstained
from tokcore.shards import shard_format
from tokcore.shards.folder import Folder, Shard

# One vocabulary can serve tokenizers that differ in how they treat case, accents, digits or spaces.
_PROBES = [
    "The Quick Brown Fox doesn't jump, e.g. over 1234567 well-kept DOGS.",
    "  Two spaces,  a\ttab and\n\nlines \n",
    "Über naïve café, ﬁve Ａ, 中文字, русский, 🙂",
    "def f(x_1):\n    return {'a': x_1 ** 2}",
]


# Two columns that can be asked for, if the source has a `JoinRules`. An example that is too long is left as it is.
IS_CUT, IS_TOO_LONG = "_tokcore_is_cut", "_tokcore_is_too_long"
EVERY_FILE = ""
_SAMPLE_RECORDS = 16


class JoinRules(msgspec.Struct, frozen=True, omit_defaults=True):
    """What joining asks of one source's records: a plain document ends in a marker, and an example fits in one row.

    An example is a conversation, or a prompt with its completion. Records are fitted as they are read, so that every
    stage of an export sees the same tokens.
    """

    row: int | None = None  # The most tokens that an example may have.
    examples: tuple[str, ...] = ()  # How the names of the input files that gave examples begin.
    eos: int | None = None  # What to add to each plain document.
    may_have_eos: bool = False  # A document's own text can end in that token, which is then not doubled.
    full_length: int | None = None  # A document of this length was truncated to fill whole rows, and gets no EOS.

    def needs(self, main: TokenSequence, lengths: np.ndarray) -> list[str]:
        """The columns that `applied_to` must be given, for records of these lengths."""
        needed = {
            main.loss_mask: self._may_cut(lengths),
            SOURCE: self.examples not in ((), (EVERY_FILE,)),
            main.name: self.may_have_eos,
        }
        return [name for name, is_needed in needed.items() if name and is_needed]

    def applied_to(self, main: TokenSequence, records: pa.RecordBatch, wanted: Collection[str]) -> pa.RecordBatch:
        """Those of the columns `wanted` that there are, without padding."""
        lengths, is_example = records[LENGTH].to_numpy().astype(np.int64), self._are_examples(records)
        kept, is_too_long = lengths, np.zeros(len(records), bool)
        if self.row and self._may_cut(lengths):
            whole = whole_answers(Ragged.from_arrow(records[main.loss_mask]).head(lengths), self.row)
            # Nothing comes before the first token, so an answer that ends there teaches nothing.
            is_too_long = is_example & (lengths > self.row) & (whole <= 1)
            kept = np.where(is_example & ~is_too_long, whole, lengths)
        added = (~is_example & self._lack_eos(main, records, lengths)).astype(np.int64)
        columns = {name: records[name] for name in records.schema.names if name in wanted}
        for name in main.among(columns):
            values = Ragged.from_arrow(records[name]).head(kept)
            columns[name] = join_padded([values], self.eos if name == main.name else 1, added).to_arrow()
        marks = {IS_CUT: kept < lengths, IS_TOO_LONG: is_too_long}
        return pa.record_batch(columns | marks | {LENGTH: pa.array(kept + added, pa.int32())})

    def _may_cut(self, lengths: np.ndarray) -> bool:
        return bool(self.row and lengths.max() > self.row)

    def _are_examples(self, records: pa.RecordBatch) -> np.ndarray:
        if self.examples in ((), (EVERY_FILE,)):
            return np.full(len(records), bool(self.examples))
        files = records[SOURCE].cast(pa.string())
        return np.any([pc.starts_with(files, each).to_numpy(zero_copy_only=False) for each in self.examples], axis=0)

    def _lack_eos(self, main: TokenSequence, records: pa.RecordBatch, lengths: np.ndarray) -> np.ndarray:
        lacks = (lengths > 0) & (lengths != self.full_length) & (self.eos is not None)
        if self.may_have_eos:
            ids = Ragged.from_arrow(records[main.name])
            lacks[lacks] = ids.values[(ids.offsets[:-1] + lengths - 1)[lacks]] != self.eos
        return lacks


def main_of(schema: Schema) -> TokenSequence:
    """Without tokens, the bytes of a record's content go through the export in place of its ids."""
    return schema.main if schema.sequences else TokenSequence(INPUT.name)


class SourceDataset(NamedTuple):
    folder: Folder
    manifest: Manifest  # With a schema, even if the dataset is older.
    sample: pa.RecordBatch  # Its first few records, which show how its documents end.
    is_unnumbered: bool = False  # It was an export's only source, before an append added others.

    @classmethod
    def of(cls, folder: Folder, manifest: Manifest) -> "SourceDataset":
        shard = manifest.shards[0]
        try:
            manifest = msgspec.structs.replace(manifest, schema=schema_of(folder, manifest))
            sample = reader_of(folder, manifest, shard).read(0, min(shard.records, _SAMPLE_RECORDS))
        except (DatasetError, pa.ArrowException, OSError, ValueError, IndexError) as error:
            raise unreadable(folder, shard) from error
        return cls(folder, manifest, sample)

    @property
    def schema(self) -> Schema:
        return schema_of(self.folder, self.manifest)

    @property
    def first_files(self) -> list[CountedFile]:
        return list(first_files(self.folder, self.manifest))

    @property
    def has_loss_mask(self) -> bool:
        return main_of(self.schema).loss_mask is not None

    @property
    def has_pairs(self) -> bool:
        return TYPE_IDS in main_of(self.schema).names

    @property
    def kind(self) -> str | None:
        """What its records are, if they cannot stand beside documents or conversations, nor be joined."""
        return "tagged words" if TAGS in self.schema.columns else RECORDS_IN_PARTS.get(len(self.schema.parts))

    @property
    def padded_to(self) -> int | None:
        return main_of(self.schema).padded_to

    @property
    def first_ids(self) -> Ragged:
        """Those of its sample, without padding."""
        return Ragged.from_arrow(self.sample[self.schema.main.name]).head(self.sample[LENGTH].to_numpy())

    def sequence(self, name: str) -> TokenSequence | None:
        return next((each for each in self.schema.sequences if each.name == name), None)

    @property
    def examples(self) -> tuple[str, ...]:
        """How the names of the input files begin that gave conversations, or prompts with completions.

        A mask cannot tell: it is all ones both for --train-on all and for a plain document with --labels.
        """
        export, counts = self.manifest.export, self.manifest.counts
        if export and "examples" in export:
            return tuple(export["examples"])
        only_labelled = export and counts.trained == counts.tokens and not self.manifest.settings.train_on
        return (EVERY_FILE,) if self.has_loss_mask and not only_labelled else ()

    @property
    def has_plain_documents(self) -> bool:
        return EVERY_FILE not in self.examples

    @property
    def end_id(self) -> int | None:
        """The marker that each of its plain documents ends in, such as an EOS or [SEP]."""
        manifest = self.manifest
        if manifest.export and "end_id" in manifest.export:
            return manifest.export["end_id"]
        if manifest.tokenizer is None or manifest.width > 1 or not self.has_plain_documents:
            return None
        if manifest.settings.eos and isinstance(manifest.tokenizer.eos_id, int):
            return manifest.tokenizer.eos_id
        ids = self.first_ids
        if not ids.lengths.all() or len(last := set(ids.values[ids.offsets[1:] - 1].tolist())) > 1:
            return None  # Known without loading the tokenizer.
        markers = () if manifest.settings.no_special_tokens else self.engine.markers.after
        return next(iter(last.intersection(markers[-1:])), None)

    @property
    def chat_template(self) -> str | None:
        """A hash of its templates. Jinja ignores a line feed at the end, which an editor may add."""
        if templates := self.manifest.settings.chat_template:
            texts = {name: text.removesuffix("\n") for name, text in templates.items()}
            return json_digest(texts)
        return (self.manifest.export or {}).get("chat_template")

    @property
    def engine(self) -> Engine:
        return own_encoder(self.folder, self.manifest).engine


def open_sources(paths: Sequence[str], output: Folder) -> list[SourceDataset]:
    sources = []
    for path in paths:
        folder, manifest, _ = version = open_version(path)
        if version.covers(output.root):
            raise UsageError(f"--output would write into {folder.root}, which is being exported. Give another folder.")
        if manifest.packed_to or shard_format(manifest.format).is_stream:
            raise UsageError(f"{folder.root} is an export that joined its documents. Export its sources again instead.")
        require_unstained(version, "Nothing was exported")
        sources.append(SourceDataset.of(folder, manifest))
    return sources


def unreadable(folder: Folder, shard: Shard, fault: str | None = None) -> DatasetError:
    """For a shard of a source. It is no damage if the version is gone, or the whole folder was made anew."""
    root = folder.root
    if not any(each.files == shard.files for each in open_in(folder, folder.version).manifest.shards):
        return DatasetError(
            f"{root} was made again while it was being exported, so nothing was published. Run the export again, and "
            "schedule it to start after the job that makes that dataset has ended."
        )
    return DatasetError(fault or f"{root}/{shard.path} is damaged or gone. Check that dataset with tokcore verify.")


def difference_in_meaning(first: tuple[Folder, Manifest], second: tuple[Folder, Manifest]) -> str | None:
    """How the ids of two datasets differ in meaning, as a phrase. How their tokenizers were saved does not count."""
    a, b = first[1].tokenizer, second[1].tokenizer
    if a is None or b is None:
        return None if a is b else "only one of the two has a tokenizer"
    if (a.vocab_size, a.width) != (b.vocab_size, b.width):
        return f"{a.spec.name} has {a.vocab_size:,} ids, and {b.spec.name} has {b.vocab_size:,}"
    if a.sha256 == b.sha256:
        return None
    names = f"{a.spec.name} and {b.spec.name}" if a.spec.name != b.spec.name else f"two versions of {a.spec.name}"
    try:
        engines = [engine_for(own_spec(folder, each), EncodeOptions()) for folder, each in (first, second)]
    except TokcoreError as error:
        return f"{names} have other files, which cannot be compared ({str(error).partition('. ')[0]})"
    definitions = [each.definition for each in engines if each.definition]
    mine, theirs = (
        map(_tokens, definitions) if len(definitions) == 2 else (dict(enumerate(spellings(e))) for e in engines)
    )
    if mine != theirs:
        number = min(number for number, _ in mine.items() ^ theirs.items())
        return f"id {number} is {mine.get(number)!r} and {theirs.get(number)!r} in {names}"
    if len({(each.markers.before, each.markers.after) for each in engines}) > 1:
        return f"{names} put other markers around a text"
    for text in _PROBES:
        if _ids(engines[0], text) != _ids(engines[1], text):
            return f"{names} give other ids for {text!r}"
    return None


def _tokens(definition: Json) -> dict[int, Any]:
    """Of a tokenizer.json. Unlike `spellings`, it tells special tokens apart."""
    added = {token["id"]: token["content"] for token in definition.get("added_tokens") or []}
    return {number: piece for piece, number in numbered_pieces(definition)} | added


def _ids(engine: Engine, text: str) -> list[Any] | None:
    try:
        return engine.encode_bare(pa.array([text])).values.tolist()
    except UnencodableText:
        return None
