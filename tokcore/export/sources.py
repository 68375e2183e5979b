"""The datasets that an export reads: whether they go together as asked, and what their documents look like."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.columns import (
    FURTHER_TEXTS,
    INPUT,
    LABELS,
    LENGTH,
    LINE,
    RECORDS_IN_PARTS,
    SOURCE,
    TAGS,
    TYPE_IDS,
    VERDICT,
    TokenSequence,
)
from tokcore.core.errors import DatasetError, TokcoreError, UsageError
from tokcore.core.options import flag, json_digest
from tokcore.core.ragged import Ragged, join_padded, whole_answers
from tokcore.core.schema import Field, Schema, is_shape
from tokcore.dataset.first_files import first_files
from tokcore.dataset.manifest import (
    TEXT_DTYPE,
    CountedFile,
    Manifest,
    own_encoder,
    own_spec,
    reader_of,
    schema_of,
)
from tokcore.dataset.versions import open_in, open_version
from tokcore.encoders.encoder import engine_for
from tokcore.encoders.engine import Engine, Json, UnencodableText
from tokcore.encoders.hf_json import numbered_pieces
from tokcore.encoders.options import EncodeOptions
from tokcore.encoders.spelling import spellings
from tokcore.export.options import ExportOptions
from tokcore.run.erasure import require_unstained
from tokcore.shards import format_for, shard_format
from tokcore.shards.folder import Folder, Shard
from tokcore.sources.values import common_shape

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
_MARKER_OPTIONS = ("no_special_tokens", "add_prefix_space")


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


def _main_of(schema: Schema) -> TokenSequence:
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
        return _main_of(self.schema).loss_mask is not None

    @property
    def has_pairs(self) -> bool:
        return TYPE_IDS in _main_of(self.schema).names

    @property
    def kind(self) -> str | None:
        """What its records are, if they cannot stand beside documents or conversations, nor be joined."""
        return "tagged words" if TAGS in self.schema.columns else RECORDS_IN_PARTS.get(len(self.schema.parts))

    @property
    def padded_to(self) -> int | None:
        return _main_of(self.schema).padded_to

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


class Shape(msgspec.Struct, frozen=True):
    """What all the documents of an export have in common."""

    schema: Schema  # Of the records that are written.
    width: int
    dtype: str  # In temporary files: the narrowest that the vocabulary allows.
    columns: list[str]  # Those that are carried beside the ids.
    left_out: list[str]
    padded_to: int | None = None
    eos_id: int | None = None
    pad_id: int | None = None  # For packed rows. None leaves them short.
    source_schemas: list[Schema] = []
    fittings: list[JoinRules] = []  # One for each source, or none if no record can change.
    widened: dict[str, str] = {}  # The type of each kept list or object whose sources give it other keys.

    @property
    def main(self) -> TokenSequence:
        return _main_of(self.schema)

    @property
    def has_label(self) -> bool:
        return self.schema.label is not None

    @property
    def cuts_examples(self) -> bool:
        return any(each.row for each in self.fittings)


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


def settled(options: ExportOptions, sources: Sequence[SourceDataset]) -> ExportOptions:
    """With the defaults that depend on the sources."""
    first = sources[0].manifest
    if text := next((each.folder.root for each in sources if each.manifest.tokenizer is None), None):
        _refuse_tokens(text, sources, options)
    format = format_for(options.format or (first.format if text else None), has_tokens=not text)
    options = msgspec.structs.replace(options, format=format)
    if not options.pack or sources[0].kind:
        return options
    with_examples = next((each.folder.root for each in sources if each.examples), None)
    if with_examples and options.pack_mode == "concat":
        raise UsageError(
            f"--pack-mode concat would part answers from their questions, since {with_examples} holds conversations "
            "or prompts. Leave out --pack-mode, and they are packed whole."
        )
    return msgspec.structs.replace(options, pack_mode=options.pack_mode or ("best-fit" if with_examples else "concat"))


def _refuse_tokens(text: str, sources: Sequence[SourceDataset], options: ExportOptions) -> None:
    """Refuses what needs tokens, of which the source `text` has none."""
    cure = f"Tokenize it first, with tokcore run --input {text} --tokenizer NAME --output DIR"
    if tokens := next((each.folder.root for each in sources if each.manifest.tokenizer), None):
        raise UsageError(f"{tokens} holds tokens, and {text} holds text. {cure}, or export them apart.")
    for name in ("pack", "labels", "no_pad"):
        if getattr(options, name):
            raise UsageError(f"{flag(name)} needs tokens, and {text} holds text. {cure}, or leave that out.")


def shape_of(sources: Sequence[SourceDataset], options: ExportOptions) -> Shape:
    first, tokenizer = sources[0], sources[0].manifest.tokenizer
    for other in (each for each in sources if each.kind != first.kind):
        mine, theirs = (each.kind or "another kind of record" for each in (first, other))
        raise UsageError(f"{first.folder.root} holds {mine}, and {other.folder.root} {theirs}. Export them apart.")
    if tokenizer is None:
        return _shape_with(_schema_of_texts(sources), sources, width=1, dtype=TEXT_DTYPE)
    for other in sources[1:]:
        _require_same_tokens(first, other, options)
    for source in sources:
        _require_fit(source, options)
    _require_same_traits(sources, lambda source: _traits(source, options))
    if (most := options.target.most_ids) and tokenizer.vocab_size > most:
        raise UsageError(
            f"The trainer of --format {options.format} takes at most {most:,} ids, and the vocabulary of "
            f"{tokenizer.spec.name} has {tokenizer.vocab_size:,}. Use --format bin, or a smaller tokenizer."
        )
    eos_id = tokenizer.eos_id if isinstance(tokenizer.eos_id, int) else None
    end_id, fittings = end_id_of(sources, options), [_fitting_of(each, options) for each in sources]
    pad_id = _pad_id(first, end_id, options) if options.pack and not options.no_pad else None
    schema = _schema_of_export(sources, options, pad_id)
    if options.labels and LABELS in schema.field_types:
        raise UsageError(
            f"--labels would replace the kept field {LABELS} of {first.folder.root}. Tokenize it without that."
        )
    return _shape_with(
        schema,
        sources,
        width=tokenizer.width,
        dtype="uint16" if tokenizer.vocab_size <= 1 << 16 else "int32",
        padded_to=None if options.no_pad else first.padded_to,
        eos_id=end_id if options.target.eos_first else eos_id,
        pad_id=pad_id,
        fittings=fittings if any(each != JoinRules() for each in fittings) else [],
    )


def _shape_with(schema: Schema, sources: Sequence[SourceDataset], **of_ids: Any) -> Shape:
    # Columns keep the order in which the sources store them. The ids, their mask and their length are handled apart.
    names = dict.fromkeys([*(name for each in sources for name in each.sample.schema.names), *schema.columns])
    origins = [name for name in (SOURCE, LINE, VERDICT) if all(name in each.sample.schema.names for each in sources)]
    main, types = _main_of(schema), [each.schema.field_types for each in sources]
    carried = {*schema.token_columns, *schema.field_types, *origins} - {main.name, main.attention_mask}
    return Shape(
        schema=schema,
        columns=[name for name in names if name in carried],
        left_out=[name for name in names if name not in carried and any(name in each for each in types)],
        source_schemas=[each.schema for each in sources],
        widened={name: kind for name, kind in schema.field_types.items() if any(each[name] != kind for each in types)},
        **of_ids,
    )


def _schema_of_texts(sources: Sequence[SourceDataset]) -> Schema:
    _require_same_traits(sources, _traits_of_text)
    return Schema(text=sources[0].schema.text, fields=_common_fields(sources), parts=sources[0].schema.parts)


def _schema_of_export(sources: Sequence[SourceDataset], options: ExportOptions, pad_id: int | None) -> Schema:
    """The sources agree in their sequences. A field is carried if all have it, and one type holds all its values."""
    first = sources[0].schema
    if options.pack:
        length = None if pad_id is None else options.pack
    else:
        length = None if options.no_pad else first.main.padded_to
    names = [*first.main.names, INPUT.attention_mask, INPUT.loss_mask if options.labels else None]
    main = INPUT.with_only(names).padded(length)
    if options.pack:
        return Schema(sequences=(main,), is_packed=True)
    further = []
    for alike in zip(*(each.schema.further for each in sources), strict=True):
        # Only a mask shows where padding begins, so a target keeps its own under --no-pad.
        is_unpadded = (options.no_pad and alike[0].attention_mask) or len({each.padded_to for each in alike}) > 1
        further.append(alike[0].padded(None) if is_unpadded else alike[0])
    return Schema(sequences=(main, *further), fields=_common_fields(sources), parts=first.parts)


def _common_fields(sources: Sequence[SourceDataset]) -> tuple[Field, ...]:
    kinds = ((each, _common_type(sources, each)) for each in sources[0].schema.fields)
    return tuple(msgspec.structs.replace(each, type=kind) for each, kind in kinds if kind)


def end_id_of(sources: Sequence[SourceDataset], options: ExportOptions) -> int | None:
    """What the export's plain documents end in. The sources agree in that."""
    return next((_end_id(each, options) for each in sources if each.has_plain_documents), None)


def _end_id(source: SourceDataset, options: ExportOptions) -> int | None:
    if (own := source.end_id) is not None or not options.adds_eos:
        return own
    if options.eos_token:
        return _token(source, "--eos-token", options.eos_token)
    tokenizer = source.manifest.own_tokenizer
    if not isinstance(tokenizer.eos_id, int):
        or_not = "" if options.target.eos_first else " If they are parts of one text, give --no-eos."
        raise UsageError(
            f"The documents of {source.folder.root} would run together: they end in no marker, and the tokenizer "
            f"{tokenizer.spec.name} states no EOS to add. Name a token with --eos-token.{or_not}"
        )
    return tokenizer.eos_id


def _fitting_of(source: SourceDataset, options: ExportOptions) -> JoinRules:
    made_with = source.manifest.settings
    fitting = JoinRules(options.pack, source.examples) if options.pack and source.examples else JoinRules()
    if not (options.adds_eos and source.has_plain_documents and source.end_id is None):
        return fitting
    limit = made_with.max_length
    return msgspec.structs.replace(
        fitting,
        examples=source.examples,
        eos=_end_id(source, options),
        may_have_eos=bool(options.eos_token or made_with.parse_special_tokens or source.manifest.export),
        full_length=limit if limit and options.pack and options.best_fit and limit % options.pack == 0 else None,
    )


def _common_type(sources: Sequence[SourceDataset], field: Field) -> str | None:
    kinds = [each.schema.field_types.get(field.name, "") for each in sources]
    if len(set(kinds)) == 1:
        return field.type
    return common if all(map(is_shape, kinds)) and is_shape(common := common_shape(kinds)) else None


def _traits_of_labels(source: SourceDataset) -> dict[str, Any]:
    label = source.schema.label
    return {"their labels' type": label and label.type, "--label-names": source.manifest.settings.label_names}


def _traits_of_text(source: SourceDataset) -> dict[str, Any]:
    content = {name: source.schema.value_types[name] for name in source.schema.content_columns}
    return {"the columns that hold their text, or the types of those": content} | _traits_of_labels(source)


def _traits(source: SourceDataset, options: ExportOptions) -> dict[str, Any]:
    """What all sources must agree in. One that is left out agrees with anything."""
    manifest = source.manifest
    traits: dict[str, Any] = {"--pair-field": source.has_pairs}
    for text in FURTHER_TEXTS:
        sequence = source.sequence(text.sequence.name)
        traits[flag(text.option)] = sequence is not None
        traits[f"--max-{text.role}-length"] = sequence and source.padded_to and sequence.padded_to
    traits |= _traits_of_labels(source)
    if not manifest.settings.chat_field:  # A template puts the markers into a conversation.
        traits |= {flag(name): getattr(manifest.settings, name) for name in _MARKER_OPTIONS}
    if source.has_plain_documents:
        end = _end_id(source, options)
        traits |= {"--eos": end is not None, "the EOS token": end}
    if template := source.chat_template:
        traits["their chat templates, so a model would learn two ways to write a conversation"] = template
    if not options.no_pad:
        traits["padding"] = source.padded_to and (source.padded_to, manifest.own_tokenizer.pad_id)
    return traits


def _require_same_tokens(first: SourceDataset, other: SourceDataset, options: ExportOptions) -> None:
    both = f"{first.folder.root} and {other.folder.root}"
    if found := difference_in_meaning(first[:2], other[:2]):
        raise UsageError(f"{both} have different tokenizers: {found}. Tokenize both with the same one.")
    if first.has_loss_mask != other.has_loss_mask and not options.labels:
        raise UsageError(f"Only one of {both} has labels. Give --labels to train on all of the other's tokens.")


def _require_same_traits(
    sources: Sequence[SourceDataset], traits_of: Callable[[SourceDataset], dict[str, Any]]
) -> None:
    seen: dict[str, tuple[str, Any]] = {}
    for source in sources:
        for name, value in traits_of(source).items():
            root, expected = seen.setdefault(name, (source.folder.root, value))
            if value != expected:
                verb = "Tokenize" if source.manifest.tokenizer else "Make"
                raise UsageError(
                    f"{root} and {source.folder.root} differ in {name}. {verb} both alike, or export them apart."
                )


def _require_fit(source: SourceDataset, options: ExportOptions) -> None:
    is_more_than_text: dict[str, Any] = {
        "has ELMo's rows of characters": source.manifest.width > 1 and "Use another tokenizer",
        "has pairs": source.has_pairs and "Tokenize it without --pair-field",
        **{
            f"has a {text.role} for each": source.sequence(text.sequence.name)
            and f"Tokenize it without {flag(text.option)}"
            for text in FURTHER_TEXTS
        },
        "has a label for each": source.schema.label and "Tokenize it without --label-field",
    }
    obstacles = {}
    if options.labels and not options.target.is_packed_sft:  # That format implies it, and --pack refuses the same.
        obstacles["--labels is for plain documents"] = is_more_than_text
    if options.joins:
        asked = "--pack" if options.pack else f"--format {options.format}"
        keeps_masks = options.pack or options.target.keeps_loss_masks
        obstacles[f"{asked} joins documents"] = is_more_than_text | {
            "is padded": source.padded_to and not options.no_pad and "Tokenize it without --pad, or give --no-pad",
            "has a loss mask, which would be lost": source.has_loss_mask and not keeps_masks and "Use bin or parquet",
        }
    for asked, faults in obstacles.items():
        if source.kind:
            cure = "Leave that out, and write bin or parquet"
            raise UsageError(f"{asked}, and {source.folder.root} holds {source.kind}, which go one to a row. {cure}.")
        for fault, cure in faults.items():
            if cure:
                raise UsageError(f"{asked}, and {source.folder.root} {fault}. {cure}, or leave that out.")


def _pad_id(source: SourceDataset, end_id: int | None, options: ExportOptions) -> int:
    if options.pad_token:
        return _token(source, "--pad-token", options.pad_token)
    tokenizer = source.manifest.own_tokenizer
    for token in (tokenizer.pad_id, tokenizer.eos_id, end_id):
        if isinstance(token, int):
            return token
    raise UsageError(f"The tokenizer {tokenizer.spec.name} has no pad token and no EOS to fill rows. Give --pad-token.")


def _token(source: SourceDataset, flag: str, text: str) -> int:
    if not isinstance(token := source.engine.find_token(text), int):
        raise UsageError(
            f"{flag} {text!r} is not a token of {source.manifest.own_tokenizer.spec.name}. Spell it as it does."
        )
    return token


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
