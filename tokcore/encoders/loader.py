"""From the name or path that a user gives to a tokenizer's spec, and to its encoder."""

import os
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from tokcore import storage
from tokcore.core.errors import UsageError, cause_of
from tokcore.core.options import build
from tokcore.encoders.encoder import Encoder, FramedEncoder
from tokcore.encoders.engine import UncorrectedTokenizer
from tokcore.encoders.hf_json import Json, ids_by_piece, is_byte_level, model_type_of, steps_in
from tokcore.encoders.location import Place, files_at, locate
from tokcore.encoders.model_config import ROLES, ModelConfig
from tokcore.encoders.model_config.builder import build_tokenizer, stated_tokens
from tokcore.encoders.model_config.classes import AS_IT_IS, CLASSES, CannotFollow, TokenizerClass, class_for
from tokcore.encoders.options import NO_TOKENIZER, EncodeOptions
from tokcore.encoders.spec import CONVERTED, FAMILIES, TokenizerSpec

_MISTRAL_TYPES = (None, "mistral", "mistral3", "voxtral", "ministral", "pixtral")
_CURE = (
    "Write the tokenizer out with `from transformers import AutoTokenizer; "
    'AutoTokenizer.from_pretrained(FOLDER).backend_tokenizer.save("tokenizer.json")`, if its class has a backend, and '
    "give that file. A file with no configuration beside it gives its own library's ids."
)


class ConfiguredTokenizer(NamedTuple):
    spec: TokenizerSpec
    config: ModelConfig | None = None
    special_tokens: Mapping[str, str] = {}  # By role, such as "eos_token".


def load_tokenizer(tokenizer: str | os.PathLike[str] = "bytes", **options: str | int | bool | None) -> Encoder:
    """Loads a tokenizer by name, hub name or path. `options` are the tokenizing options of `tokcore run`.

    >>> load_tokenizer("openai-community/gpt2", eos=True).encode("Hello world")
    [15496, 995, 50256]
    """
    chosen = build(EncodeOptions, {"tokenizer": tokenizer, **options})
    return FramedEncoder(spec_for(chosen), chosen)


def spec_for(options: EncodeOptions) -> TokenizerSpec:
    """The spec of the options' tokenizer, with what they add to a rank file."""
    spec = resolve_tokenizer(options.tokenizer)
    if not options.rank_pattern and not options.rank_special_tokens:
        return spec
    if spec.family != "tiktoken":
        raise UsageError(
            f"--rank-pattern and --rank-special-tokens are for tiktoken files, and {spec.name} is none. Leave them out."
        )
    settings = {"pattern": options.rank_pattern, "special_tokens": list(options.rank_special_tokens)}
    return msgspec.structs.replace(spec, settings=settings)


def resolve_tokenizer(name: str | os.PathLike[str]) -> TokenizerSpec:
    name = os.fspath(name)
    if name == NO_TOKENIZER:
        raise UsageError("none is no tokenizer. Only tokcore run and preview take it, to make a dataset of text.")
    place = locate(name)
    spec = read_model(name, place).spec if place else TokenizerSpec.of(name, name, {}, {})
    return msgspec.structs.replace(spec, is_public=not place or not storage.absolute(name).startswith(place.folder))


def read_model(name: str, place: Place) -> ConfiguredTokenizer:
    """The spec of the tokenizer at a place, as its configuration has it, or a refusal that says why."""
    family, paths = files_at(name, *place)
    if family in ("tiktoken", "tekken"):
        from tokcore.encoders.rank_files import named_tokens

        spec = TokenizerSpec.of(name, family, paths, {})
        return ConfiguredTokenizer(spec, None, named_tokens(spec.source()))
    if not FAMILIES[family].reads_config:
        return ConfiguredTokenizer(TokenizerSpec.of(name, family, paths, {}))
    config = ModelConfig.at(place)
    spec = TokenizerSpec.of(name, family, paths, config.settings(FAMILIES[family].config_keys))
    # A user who names a .model, though a tokenizer.json lies beside it, wants sentencepiece's own ids.
    is_by_itself = family == "sentencepiece" and "tokenizer.json" in place.names
    if is_by_itself:
        _refuse_renumbered(spec, place.folder)
    if is_by_itself or not config.describes_a_tokenizer:
        return ConfiguredTokenizer(spec, config, {role: spec.settings[role] for role in ROLES if role in spec.settings})
    try:
        return _followed(spec, config)
    except CannotFollow as error:
        raise UsageError(f"{name}: tokcore cannot follow {error}, and would give wrong ids. {_CURE}") from None
    except UsageError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UsageError(
            f"{name}: a file of the tokenizer lacks a setting, or has one of the wrong type ({cause_of(error)}). "
            "Fetch or save it again."
        ) from error


def _refuse_renumbered(spec: TokenizerSpec, folder: str) -> None:
    """XLM-R and mBART shift their pieces' ids, so those of the .model would be nonsense to the model."""
    from google.protobuf.message import DecodeError

    from tokcore.encoders.spm_model import parse_model

    try:
        ids = ids_by_piece(msgspec.json.decode(storage.read_bytes(f"{folder}/tokenizer.json")))
        pieces = parse_model(spec.read_files()["*.model"]).pieces
    except (DecodeError, FileNotFoundError, KeyError, TypeError, ValueError):
        return  # Nothing can be compared. A damaged .model is refused later, when it is loaded.
    sample = range(0, len(pieces), len(pieces) // 100 + 1)
    if sum(ids.get(pieces[number].spelling, number) != number for number in sample) > 0.9 * len(sample):
        raise UsageError(
            f"{spec.name} numbers its pieces otherwise than the tokenizer.json beside it, so its ids are not the "
            "model's. Give the folder. For sentencepiece's own ids, copy the file to a folder of its own."
        )


def _followed(spec: TokenizerSpec, config: ModelConfig) -> ConfiguredTokenizer:
    """Adds to the spec the corrections that make its ids those of transformers' AutoTokenizer."""
    is_json = spec.family == "tokenizer.json"
    own_json = _draft(spec) if is_json else None
    name = class_for(spec.name, config, own_json is not None and is_byte_level(own_json.definition))
    kind, title = CLASSES[name], f"the class {name}Tokenizer"
    given = kind.defaults | config.arguments()
    if not is_json and (kind.needs_json or (spec.family == "sentencepiece" and not kind.pieces)):
        raise CannotFollow(f"{title} without a tokenizer.json")
    if spec.family == "sentencepiece":
        spec, given = _converted(spec, kind, config, given)
    elif name == AS_IT_IS and not is_json and config.names_a_kind:
        stated = config.model.get("model_type") or config.stated_class
        raise UsageError(f"{spec.name} is a {stated}, whose rules its files lack. Give its tokenizer.json.")
    draft = own_json or _draft(spec)
    if kind.model_type not in (None, found := model_type_of(draft.definition)):
        raise CannotFollow(f"{title}, which is for {kind.model_type}, with a {found} vocabulary")
    if given.get("fix_mistral_regex") and _would_be_fixed(draft.definition, config):
        raise CannotFollow("fix_mistral_regex")
    corrections, special_tokens = build_tokenizer(draft, kind, config, given, is_json)
    return ConfiguredTokenizer(msgspec.structs.replace(spec, corrections=corrections), config, special_tokens)


def _draft(spec: TokenizerSpec) -> UncorrectedTokenizer:
    return FAMILIES[spec.family].draft(spec.source())


def _converted(
    spec: TokenizerSpec, kind: TokenizerClass, config: ModelConfig, given: Json
) -> tuple[TokenizerSpec, Json]:
    """The spec of the model as a tokenizer.json, and the class's arguments with those that the model supplies.

    transformers 5 runs a SentencePiece model on tokenizers, whose ids are not always those of sentencepiece.
    """
    from tokcore.encoders.spm_model import CONTROL, UNIGRAM, USER_DEFINED, open_model, parse_model, spellings_of

    assert kind.pieces
    file = spec.source().files["*.model"]
    library, model = open_model(*file), parse_model(file.data)
    own_type = "Unigram" if model.trainer.model_type == UNIGRAM else "BPE"
    settings = kind.pieces(given) | {"model_type": kind.model_type or own_type}
    marks = [{"content": piece, "special": True} for piece in spellings_of(model, CONTROL)]
    if kind.model_type == "BPE":
        marks += [{"content": piece, "normalized": False} for piece in spellings_of(model, USER_DEFINED)]
    given = given | {"additional_special_tokens": marks, "unk_id": library.unk_id()}
    if not kind.rules:
        stated = stated_tokens(config, [])
        names = {str(number): token["content"] for number, token in stated.items() if number < len(model.pieces)}
        settings |= {"own_rules": True, "legacy": bool(given.get("legacy", True)), "names": names}
        ids = {"bos_token": library.bos_id(), "eos_token": library.eos_id(), "unk_token": library.unk_id()}
        named = {role: model.pieces[number].spelling for role, number in ids.items() if number >= 0}
        given = named | given | {"stated_are_raw": model.normalizer.adds_space}
    return TokenizerSpec.of(spec.name, CONVERTED, {"*.model": file.name}, settings), given


def _would_be_fixed(definition: Json, config: ModelConfig) -> bool:
    """Whether transformers would swap in Mistral's corrected pattern. A file that it saved has that already."""
    first = next(iter(steps_in(definition.get("pre_tokenizer"))), None)
    if not first or len(definition["model"]["vocab"]) < 100_000:
        return False
    is_fixed = r"\p{Lu}\p{Lt}" in first.get("pattern", {}).get("Regex", "")
    return not is_fixed and config.model.get("model_type") in _MISTRAL_TYPES
