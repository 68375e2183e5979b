"""The fine-tuning options with the template's text in place of its file, as workers and the manifest have them."""

import json
import os
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from tokcore import storage
from tokcore.chat.options import TuningOptions
from tokcore.core.errors import UsageError
from tokcore.core.options import pick, that_are_set
from tokcore.encoders.engine import text_of
from tokcore.encoders.loader import read_model
from tokcore.encoders.location import Place, locate
from tokcore.encoders.model_config import require_one_language
from tokcore.sources.options import ReadOptions

DEFAULT_DATE = "2024-07-26"  # Llama 3.1's template falls back on this one.
_DEFAULT_TEMPLATE, _OTHER_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
_FILES = (_DEFAULT_TEMPLATE, f"{_OTHER_TEMPLATES}/*.jinja")
_CONFIG = "tokenizer_config.json"
# What a manifest's options call the fields of a `ChatSpec`, where that differs.
_OPTION_OF = {
    "templates": "chat_template",
    "special_tokens": "chat_special_tokens",
    "variables": "template_vars",
    "date": "chat_date",
}


class ChatSpec(msgspec.Struct, frozen=True, rename=_OPTION_OF):
    """How conversations are rendered, and what is trained."""

    templates: dict[str, str]  # By name: "tool_use" serves conversations with tools, and "default" the rest.
    special_tokens: dict[str, str] = {}  # Such as bos_token, which templates read as variables.
    variables: dict[str, Any] = {}
    train_on: Literal["assistant", "last", "all"] = "assistant"
    date: str = "2025-01-01"  # What a template takes for today.
    as_chat: bool = False  # Whether a prompt and a completion that are strings go through the template too.
    allow_loss: tuple[str, ...] = ()  # The kinds of part that the template may leave out.


class ChatSettings(NamedTuple):
    """What a chat template needs from a model's configuration."""

    templates: dict[str, str]  # By name. A model's only template is called "default".
    special_tokens: dict[str, str]  # Such as {"eos_token": "</s>"}: the variables that transformers gives a template.


def chat_settings(name: str | os.PathLike[str]) -> ChatSettings:
    """For a folder, a file or a hub name. Both are empty for a tokenizer that has no configuration."""
    place = locate(os.fspath(name), also=_FILES)
    if not place:
        return ChatSettings({}, {})
    model = read_model(os.fspath(name), place)
    stated = model.config and model.config.tokenizer.get("chat_template")
    return ChatSettings(_template_files(place) or _by_name(stated), dict(model.special_tokens))


def _templates_at(name: str) -> dict[str, str]:
    """Those that --chat-template names. A model's tokenizer is not loaded, and a folder need not have one."""
    if storage.stat(path := storage.absolute(name)):
        try:
            text = storage.read_bytes(path).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise UsageError(f"The chat template {name} is not UTF-8. Save it as that.") from None
        templates = _stated_in(text) if name.endswith(".json") else {"default": text}
        fault = "is no JSON object with a chat_template. Give --chat-template a Jinja file, or a model"
    elif name.endswith((".jinja", ".jinja2", ".j2", ".txt", ".json")):
        raise UsageError(f"No such chat template: {name}. Check the path.")
    else:
        place = locate(name, also=_FILES)
        templates = _template_files(place) if place else {}
        if place and not templates and _CONFIG in place.names:
            templates = _stated_in(_text_at(f"{place.folder}/{_CONFIG}"))
        fault = "has no chat template. Give --chat-template a Jinja file, or a model that has one"
    if not templates:
        raise UsageError(f"{name} {fault}.")
    return templates


def _text_at(path: str) -> str:
    return text_of(storage.read_bytes(path), path)


def _stated_in(config: str) -> dict[str, str]:
    """Those in a file such as tokenizer_config.json."""
    try:
        return _by_name(json.loads(config).get("chat_template"))
    except (ValueError, AttributeError):
        return {}


def _template_files(place: Place) -> dict[str, str]:
    paths = {"default": f"{place.folder}/{_DEFAULT_TEMPLATE}"} if _DEFAULT_TEMPLATE in place.names else {}
    others = f"{place.folder}/{_OTHER_TEMPLATES}"
    for file in sorted(storage.list_files(others)):
        if file.endswith(".jinja") and "/" not in file:
            paths[file.removesuffix(".jinja")] = f"{others}/{file}"
    return {name: _text_at(path).replace("\r\n", "\n") for name, path in paths.items()}


def _by_name(stated: Any) -> dict[str, str]:
    if isinstance(stated, list):
        return {each["name"]: each["template"] for each in stated}
    return {"default": stated} if isinstance(stated, str) else stated or {}


class Tuning(msgspec.Struct, frozen=True):
    chat: ChatSpec | None = None  # Set if the records are conversations, or prompts with completions.
    max_target_length: int | None = None
    has_other_template: bool = False  # Than the tokenizer's own. Only the check before a job needs it.
    parts: tuple[str, ...] = ()  # As in `ReadOptions.parts`.
    may_lose_words: bool = False  # Tagged ones that give no token.

    @classmethod
    def recorded(cls, options: Mapping[str, Any]) -> "Tuning":
        return cls(
            msgspec.convert(options, ChatSpec) if "chat_template" in options else None,
            options.get("max_target_length"),
            parts=pick(ReadOptions, options).parts,
            may_lose_words="words" in options.get("allow_loss", ()),
        )

    def max_length_of(self, role: str) -> int | None:
        """The limit of a further text, if it has one apart from --max-length."""
        return getattr(self, f"max_{role}_length", None)

    def as_options(self) -> dict[str, Any]:
        """Under the names of the flags, so that a change can be told in the user's terms."""
        others = {"max_target_length": self.max_target_length, "allow_loss": ["words"] if self.may_lose_words else []}
        return (msgspec.to_builtins(self.chat) or {}) | that_are_set(others)


PLAIN = Tuning()


def settle_tuning(options: TuningOptions, reading: ReadOptions, tokenizer: str) -> Tuning:
    if reading.target_field:
        require_one_language(tokenizer)
    if not reading.reads_conversations:
        return Tuning(max_target_length=options.max_target_length, may_lose_words="words" in options.allow_loss)
    model = chat_settings(tokenizer)
    templates = _templates_at(options.chat_template) if options.chat_template else model.templates
    as_chat = options.asks_for_a_template and not reading.chat_field
    if (reading.chat_field or as_chat) and not templates:
        raise no_template(tokenizer)
    date, train_on = str(options.chat_date or DEFAULT_DATE), options.train_on or "assistant"
    chat = ChatSpec(templates, model.special_tokens, options.variables, train_on, date, as_chat, options.allow_loss)
    return Tuning(chat, has_other_template=templates != model.templates, parts=reading.parts)


def no_template(tokenizer: str) -> UsageError:
    return UsageError(
        f"The tokenizer {tokenizer} has no chat template, so it cannot take messages. "
        "Name the model's instruction-tuned version with --tokenizer, or give --chat-template FILE."
    )
