"""A model's configuration files, read as transformers 5 reads them. This is the only place that does, for any family.

`classes` knows transformers' tokenizer classes, and `builder` applies one and the configuration to a draft.
"""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from tokcore import storage
from tokcore.core.errors import UsageError, cause_of
from tokcore.encoders.hf_json import Json
from tokcore.encoders.location import CONFIG_FILES, Place, locate, refuse_pointer

ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))  # In transformers' order.
_SWITCHES = ("do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space")
_MODEL_FACTS = {"tokenizer_class": str, "model_type": str, "vocab_size": int, "additional_special_tokens": list}


class ModelConfig(NamedTuple):
    """Each file's content, in the order of CONFIG_FILES. It is empty if the file is not there."""

    generation: Json
    model: Json
    special_tokens: Json
    tokenizer: Json
    added_ids: Json

    @classmethod
    def at(cls, place: Place) -> "ModelConfig":
        return cls(*(_read(f"{place.folder}/{file}") if file in place.names else {} for file in CONFIG_FILES))

    @property
    def names_a_kind(self) -> bool:
        return bool(self.stated_class or self.model.get("model_type"))

    @property
    def describes_a_tokenizer(self) -> bool:
        """Any program may have left a config.json, so that file counts only if it names a kind of model."""
        return bool(self.names_a_kind or self.tokenizer or self.special_tokens or self.added_ids)

    @property
    def stated_class(self) -> str | None:
        stated = self.tokenizer.get("tokenizer_class") or self.model.get("tokenizer_class")
        return str(stated).removesuffix("Fast") if stated else None

    def settings(self, facts: Collection[str]) -> Json:
        """What a draft is made with. These are part of every dataset's hash, so they must stay as they are."""
        settings: Json = {}
        for config in (self.generation, self.model, self.special_tokens, self.tokenizer):  # Later files win.
            settings |= _settings_in(config, facts)
        return settings

    def arguments(self) -> Json:
        """What transformers passes to the tokenizer's class. A token is a string, or a dict with its `content`."""
        arguments = dict(self.tokenizer)
        if "additional_special_tokens" in arguments and not arguments.get("extra_special_tokens"):
            arguments["extra_special_tokens"] = arguments.pop("additional_special_tokens")
        arguments = _with_own_roles(arguments)
        if "added_tokens_decoder" in self.tokenizer:  # Then special_tokens_map.json does not count.
            return arguments
        for key, value in self.special_tokens.items():
            if key == "extra_special_tokens" and isinstance(value, list):
                value = [*(arguments.get(key) or []), *value]
            arguments[key] = value | {"special": True} if _is_token(value) and isinstance(value, dict) else value
        return _with_own_roles(arguments)


def spelling(token: Any) -> str | None:
    """The text of a token that is given as a string or as a dict. None for anything else."""
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def _is_token(value: Any) -> bool:
    return spelling(value) is not None


def named_tokens(arguments: Json) -> Json:
    """The tokens that have a role, such as eos_token, in the order in which transformers gives them ids."""
    others = [key for key in arguments if key.endswith("_token") or key in arguments.get("own_roles", ())]
    return {key: arguments[key] for key in (*ROLES, *others) if _is_token(arguments.get(key))}


def unnamed_tokens(arguments: Json) -> list[Any]:
    return arguments.get("extra_special_tokens", arguments.get("additional_special_tokens")) or []


def require_one_language(name: str) -> None:
    """Refuses a model that does not encode the targets of sequence-to-sequence records as it does their texts.

    mBART and NLLB mark a target with a language of its own, if their configuration names one.
    """
    place = locate(name)
    stated = ModelConfig.at(place).tokenizer if place else {}
    if stated.get("tgt_lang") not in (None, stated.get("src_lang")):
        raise UsageError(
            f"{name}: tokcore cannot follow tgt_lang, and would mark each target with the language of its text. "
            "Tokenize the targets as a dataset of their own, with src_lang set to their language."
        )


def _with_own_roles(arguments: Json) -> Json:
    """extra_special_tokens may give its tokens names, such as image_token. Each is then an argument of its own."""
    if isinstance(arguments.get("extra_special_tokens"), dict):
        named = arguments.pop("extra_special_tokens")
        arguments |= named | {"own_roles": [*arguments.get("own_roles", ()), *named]}
    return arguments


def _read(path: str) -> Json:
    try:
        data = storage.read_bytes(path)
        refuse_pointer(data, path)
        config = json.loads(data)  # Not msgspec: some configs hold Infinity.
    except UsageError:
        raise
    except (ValueError, FileNotFoundError) as error:
        raise UsageError(f"Cannot read {path}: {cause_of(error)}. Fetch it again, or move it away.") from None
    return config if isinstance(config, dict) else {}


def _settings_in(config: Json, facts: Collection[str]) -> Json:
    settings = {key: config[key] for key in _SWITCHES if isinstance(config.get(key), bool)}
    settings |= {key: config[key] for key in facts if isinstance(config.get(key), _MODEL_FACTS[key])}
    if others := settings.get("additional_special_tokens"):
        settings["additional_special_tokens"] = [token for each in others if (token := spelling(each))]
    settings |= {key: token for key in ROLES if (token := spelling(config.get(key)))}
    for key in ("eos_token_id", "pad_token_id"):
        # A list of several ids names no single token, and tokcore does not pick one.
        number = config[key][0] if isinstance(config.get(key), list) and len(config[key]) == 1 else config.get(key)
        if isinstance(number, int):
            settings[key] = number
    return settings
