"""The fine-tuning options with the template's text in place of its file, as workers and the manifest have them."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tokcore import storage
from tokcore.core.errors import UsageError
from tokcore.core.options import that_are_set
from tokcore.encoders.chat.spec import ChatSpec
from tokcore.encoders.model_config import chat_settings
from tokcore.encoders.model_config.chat import stated_templates, templates_of
from tokcore.encoders.model_config.targets import require_one_language
from tokcore.run.tuning.options import TuningOptions
from tokcore.sources.options import ReadOptions

DEFAULT_DATE = "2024-07-26"  # Llama 3.1's template falls back on this one.
_OPTION_OF = {field: f"chat_{field}" for field in ChatSpec.__struct_fields__} | {
    "templates": "chat_template",
    "variables": "template_vars",
    **{same: same for same in ("train_on", "as_chat", "allow_loss")},
}


class Tuning(msgspec.Struct, frozen=True):
    chat: ChatSpec | None = None  # Set if the records are conversations, or prompts with completions.
    max_target_length: int | None = None
    has_other_template: bool = False  # Than the tokenizer's own. Only the check before a job needs it.

    @classmethod
    def recorded(cls, options: Mapping[str, Any]) -> "Tuning":
        chat = {field: options[name] for field, name in _OPTION_OF.items() if name in options}
        return cls(msgspec.convert(chat, ChatSpec) if chat else None, options.get("max_target_length"))

    def as_options(self) -> dict[str, Any]:
        """Under the names of the flags, so that a change can be told in the user's terms."""
        chat = {_OPTION_OF[field]: value for field, value in (msgspec.to_builtins(self.chat) or {}).items()}
        return chat | that_are_set({"max_target_length": self.max_target_length})


PLAIN = Tuning()


def settle_tuning(options: TuningOptions, reading: ReadOptions, tokenizer: str) -> Tuning:
    if reading.target_field:
        require_one_language(tokenizer)
    if not reading.reads_conversations:
        return Tuning(max_target_length=options.max_target_length)
    model = chat_settings(tokenizer)
    templates = _templates_at(options.chat_template) if options.chat_template else model.templates
    as_chat = options.asks_for_a_template and not reading.chat_field
    if (reading.chat_field or as_chat) and not templates:
        raise no_template(tokenizer)
    date, train_on = str(options.chat_date or DEFAULT_DATE), options.train_on or "assistant"
    chat = ChatSpec(templates, model.special_tokens, options.variables, train_on, date, as_chat, options.allow_loss)
    return Tuning(chat, has_other_template=templates != model.templates)


def no_template(tokenizer: str) -> UsageError:
    return UsageError(
        f"The tokenizer {tokenizer} has no chat template, so it cannot take messages. "
        "Name the model's instruction-tuned version with --tokenizer, or give --chat-template FILE."
    )


def _templates_at(name: str) -> dict[str, str]:
    path = storage.absolute(name)
    if storage.stat(path):
        return _templates_in(name, storage.read_bytes(path))
    if name.endswith((".jinja", ".jinja2", ".j2", ".txt", ".json")):
        raise UsageError(f"No such chat template: {name}. Check the path.")
    if templates := templates_of(name):
        return templates
    raise UsageError(f"{name} has no chat template. Give --chat-template a Jinja file, or a model that has one.")


def _templates_in(name: str, content: bytes) -> dict[str, str]:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"The chat template {name} is not UTF-8. Save it as that.") from None
    return stated_templates(text, name) if name.endswith(".json") else {"default": text}
