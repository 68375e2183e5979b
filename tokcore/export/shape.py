"""What all the documents of an export have in common, and the refusal of sources that do not go together as asked."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from tokcore.core.columns import FURTHER_TEXTS, INPUT, LABELS, LINE, SOURCE, VERDICT, TokenSequence
from tokcore.core.errors import UsageError
from tokcore.core.options import flag
from tokcore.core.schema import Field, Schema, is_shape
from tokcore.dataset.manifest import TEXT_DTYPE
from tokcore.export.options import ExportOptions
from tokcore.export.sources import JoinRules, SourceDataset, difference_in_meaning, main_of
from tokcore.shards import format_for
from tokcore.sources.values import common_shape

_MARKER_OPTIONS = ("no_special_tokens", "add_prefix_space")


class Shape(msgspec.Struct, frozen=True):
    """Its fields count in an export's fingerprint, so to rename or reorder one makes every export out of date."""

    schema: Schema  # Of the records that are written.
    width: int
    dtype: str  # In temporary files: the narrowest that the vocabulary allows.
    columns: list[str]  # Those that are carried beside the ids.
    left_out: list[str]
    padded_to: int | None = None
    eos_id: int | None = None
    pad_id: int | None = None  # For packed rows. None leaves them short.
    source_schemas: list[Schema] = []
    fittings: list[JoinRules] = []  # What joining does to each source's records. Empty if it changes none.
    widened: dict[str, str] = {}  # The type of each kept list or object whose sources give it other keys.

    @property
    def main(self) -> TokenSequence:
        return main_of(self.schema)

    @property
    def has_label(self) -> bool:
        return self.schema.label is not None

    @property
    def cuts_examples(self) -> bool:
        return any(each.row for each in self.fittings)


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
    main, types = main_of(schema), [each.schema.field_types for each in sources]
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
