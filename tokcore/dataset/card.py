"""The card: a README.md that tells Hugging Face's `datasets` where the splits are, and a reader how they were made.

It is meant to be published. So it shows only what is known to be harmless: figures, and the few kinds of string that
can be neither a path nor a record's text.
"""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import msgspec

from tokcore.core.columns import IDS, INPUT
from tokcore.core.errors import plural, printable
from tokcore.core.options import flag, json_digest
from tokcore.core.schema import JSON, Schema, TypeShape, parsed_shape
from tokcore.dataset import fixed_names
from tokcore.dataset.manifest import Manifest, schema_of
from tokcore.dataset.pages import size_of
from tokcore.shards import shard_format
from tokcore.shards.folder import Folder
from tokcore.shards.format import hub_split_names

# `datasets` reads the second after the first. It has what must stay current even if a user has taken over the card.
CARD, INFO = "README.md", ".huggingface.yaml"

_MOST_HASHED = 10_000  # Shards, so that a commit need not read all the pages of a huge dataset.
_UNREADABLE = "load_dataset cannot read this format - use tokcore.open_dataset(folder).to_hf()"
_DTYPES = {"int": "int64", "float": "float64", "bool": "bool", "string": "string", JSON: "json"}
_HARMLESS_OPTION = re.compile(r"(\w+_)?field|label_names|split_by|weights(_by)?|top|train_on|pack_mode|(eos|pad)_token")
_HARMLESS_LIMITS = re.compile(r"( ?(field|min|max)=[\w.+-]+)+")
_NOT_OF_INTEREST = ("max_record_bytes", "rules", "edited", "steps", "split", "field_types", "format")


def with_card(folder: Folder, manifest: Manifest) -> Manifest:
    """Stores the card, for the commit to put in its place unless a user's file is there."""
    # A pipeline's shards may differ in their fields. Then it has no schema, and they are not in their place yet.
    is_known = manifest.schema or manifest.export
    schema = schema_of(folder, manifest) if is_known else Schema(sequences=(INPUT.with_only([IDS]),))
    stored = {name: fixed_names.store(folder, name, data) for name, data in _card_files(manifest, schema).items()}
    return msgspec.structs.replace(manifest, fixed_names=manifest.fixed_names | stored)


def _card_files(manifest: Manifest, schema: Schema) -> dict[str, bytes]:
    """By their fixed names. They follow from the dataset's content and options, and not from where anything lies."""
    description = "\n".join(_description(manifest, schema))
    if not shard_format(manifest.format).loads_as:
        # With no pattern, `datasets` would return the sidecars. This one finds nothing, and its error shows it.
        config = f"configs:\n- config_name: default\n  data_files: {_yaml(_UNREADABLE)}"
        return {CARD: f"---\n{config}\n---\n\n{description}\n".encode()}
    config, info = "\n".join(_config(manifest)), "\n".join(_info(manifest, schema))
    return {CARD: f"---\n{config}\n{info}\n---\n\n{description}\n".encode(), INFO: f"{info}\n".encode()}


def _content_digest(manifest: Manifest) -> str:
    """The fingerprint alone will not do: --rebuild keeps it, even if a step now gives other results."""
    hashes = [each.sha256 for each in islice(manifest.shards, _MOST_HASHED)]
    rest = manifest.fingerprint if len(manifest.shards) > _MOST_HASHED else None
    return json_digest((hashes, rest, manifest.counts.tokens))[:32]


def _config(manifest: Manifest) -> Iterator[str]:
    format = shard_format(manifest.format)
    yield "configs:\n- config_name: default\n  data_files:"
    for split, name in _loaded_splits(manifest).items():
        yield f"  - split: {_yaml(name)}\n    path: {_yaml(f'{split}/*{format.writer.suffixes[0]}')}"


def _info(manifest: Manifest, schema: Schema) -> Iterator[str]:
    # `datasets` keys its cache by the folder's last name and by this metadata, and never looks at the files.
    yield f"dataset_info:\n  description: {_yaml(f'Made by tokcore. Content: {_content_digest(manifest)}')}"
    if shard_format(manifest.format).loads_as == "lines":  # Or it would guess the types from the first lines.
        yield "  features:"
        for name, kind in schema.value_types.items():
            if name in schema.for_trainers:
                yield f"  - {_yaml({'name': name, **_feature(parsed_shape(kind))})}"


def _loaded_splits(manifest: Manifest) -> dict[str, str]:
    """`datasets` fails on a split that has no records."""
    return hub_split_names([split for split, shards in manifest.splits.items() if shards])


def _feature(shape: TypeShape) -> dict[str, Any]:
    if isinstance(shape, list):
        return {"list": _feature(shape[0])}
    if isinstance(shape, dict):
        return {"struct": [{"name": name, **_feature(each)} for name, each in shape.items()]}
    return {"dtype": _DTYPES[shape]}


def _yaml(value: Any) -> str:
    """JSON is YAML, on one line, once the characters are escaped that YAML forbids or takes for a line's end."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _code(text: str) -> str:
    """As Markdown's code, which nothing in the text can end."""
    return "`" + (printable(text).replace("`", r"\x60").replace("|", r"\x7c") or " ") + "`"


def _description(manifest: Manifest, schema: Schema) -> Iterator[str]:
    is_loadable = bool(shard_format(manifest.format).loads_as)
    yield f"# A dataset of {'tokens' if manifest.tokenizer else 'text'}\n"
    yield f"tokcore wrote this dataset in the format {_code(manifest.format)}. To load it:\n"
    call = "datasets.load_dataset(folder)" if is_loadable else 'tokcore.open_dataset(folder, split="train").to_hf()'
    yield f"```python\n{call}\n```\n"
    yield f"| split | records | {manifest.unit}s |\n| --- | ---: | ---: |"
    names = _loaded_splits(manifest) if is_loadable else {}
    for split, shards in manifest.splits.items():
        size = size_of(shards)
        renamed = f", loaded as {_code(names[split])}" if names.get(split, split) != split else ""
        yield f"| {_code(split)}{renamed} | {size.records:,} | {size.tokens:,} |"
    yield f"\nIn tokcore, a record has {', '.join(map(_code, schema.for_trainers))}."
    if schema.is_packed:
        yield "It is a row of several documents, which a model must keep apart, as `tokcore.Collator(model)` does."
    if shard_format(manifest.format).is_packed_sft:
        yield "The files have the trainer's own columns instead, with a loss mask that is shifted by one token."
    if len(schema.ids_of_parts) > 1:
        yield "The ids that follow `prompt_ids` do not repeat the prompt. A reward model needs them joined."
    yield "\n## How it was made\n"
    yield from (f"- {line}" for line in _history(manifest))


def _history(manifest: Manifest) -> Iterator[str]:
    counts, export = manifest.counts, manifest.export
    yield f"Input: {plural(len(manifest.inputs), 'file')}."
    if options := _flags(manifest.options, mentions_hidden=False):
        yield f"Options: {options}."
    for step in manifest.options.get("steps") or ():
        if _is_built_in(step):
            settings = (f"{name}={_shown(name, value) or '...'}" for name, value in _set(step.get("options", {})))
            yield f"Step: {_code(' '.join([step['use'], *settings]))}."
        else:
            yield "Step: code of the author's own."
    if tokenizer := manifest.tokenizer:
        name = _code(tokenizer.spec.name) if tokenizer.spec.is_public else "the author's own copy"
        yield f"Tokenizer: {name}, with {tokenizer.vocab_size:,} ids and the hash `{tokenizer.sha256[:12]}`."
    if export:
        options = _flags(export["options"], mentions_hidden=True)
        yield f"Exported from {plural(len(export['sources']), 'dataset')}{options and ' with '}{options}."
        for number, source in enumerate(export["sources"] if len(export["sources"]) > 1 else (), 1):
            share, epochs = source.get("share", 0), source.get("epochs", 0)
            yield f"Dataset {number} gave {share:.1%} of `train`, in {epochs:.3g} epochs."
    yield f"Records: {counts.read:,} read, and {counts.written:,} written."
    for verb, reasons in (("Dropped", counts.dropped), ("Rejected", counts.rejected)):
        if reasons:
            shown = {reason: count for reason, count in sorted(reasons.items()) if _is_own_reason(manifest, reason)}
            parts = [f"{count:,} as {_code(reason)}" for reason, count in shown.items()]
            if rest := sum(reasons.values()) - sum(shown.values()):
                parts.append(f"{rest:,} for other reasons" if shown else f"{rest:,}")
            yield f"{verb}: {', '.join(parts)}."


def _is_built_in(step: Mapping[str, Any]) -> bool:
    """A user's step is named by its file or module, and its function."""
    return step["use"].isidentifier() and len(step.get("code", "")) < 64


def _is_own_reason(manifest: Manifest, reason: str) -> bool:
    """A user's code may make a reason out of the record that it drops."""
    steps = manifest.options.get("steps") or ()
    if manifest.export or (manifest.made_by == "run" and all(map(_is_built_in, steps))):
        return True
    return any(_is_built_in(step) and reason.partition(":")[0] == step["use"] for step in steps)


def _set(options: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """A zero counts, as in --shuffle 0."""
    given = ((name, value) for name, value in sorted(options.items()) if name not in _NOT_OF_INTEREST)
    return [(name, value) for name, value in given if value or (value == 0 and value is not False)]


def _flags(options: Mapping[str, Any], mentions_hidden: bool) -> str:
    words = []
    for name, value in _set(options):
        if (name, value) == ("text_field", "text"):  # Recorded even where the records have no such field.
            continue
        if value is True:
            words.append(flag(name))
        elif (shown := _shown(name, value)) or mentions_hidden:
            words.append(f"{flag(name)} {shown or '...'}")
    return ", ".join(map(_code, words))


def _shown(name: str, value: Any) -> str | None:
    if isinstance(value, list | tuple):
        parts = [_shown(name, each) for each in value]
        return ",".join(filter(None, parts)) if all(parts) else None
    if isinstance(value, str):
        return value if _HARMLESS_OPTION.fullmatch(name) or _HARMLESS_LIMITS.fullmatch(value) else None
    return json.dumps(value) if isinstance(value, int | float) else None
