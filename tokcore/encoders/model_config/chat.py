"""What a chat template needs from a model's configuration."""

import json
import os
from typing import Any, NamedTuple

from tokcore import storage
from tokcore.core.errors import UsageError
from tokcore.encoders.files import text_of
from tokcore.encoders.locating import Place, locate
from tokcore.encoders.model_config.following import read_model

_DEFAULT_TEMPLATE, _OTHER_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
_FILES = (_DEFAULT_TEMPLATE, f"{_OTHER_TEMPLATES}/*.jinja")
_CONFIG = "tokenizer_config.json"


class ChatSettings(NamedTuple):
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


def templates_of(name: str) -> dict[str, str]:
    """Those of a folder or a hub name. Its tokenizer is not loaded, and a folder need not have one."""
    place = locate(name, also=_FILES)
    if not place or (not (found := _template_files(place)) and _CONFIG not in place.names):
        return {}
    path = f"{place.folder}/{_CONFIG}"
    return found or _by_name(_stated(text_of(storage.read_bytes(path), path)))


def stated_templates(config: str, path: str) -> dict[str, str]:
    """Those in a file such as tokenizer_config.json."""
    if templates := _by_name(_stated(config)):
        return templates
    raise UsageError(f"{path} is no JSON object with a chat_template. Give --chat-template a Jinja file, or a model.")


def _stated(config: str) -> Any:
    try:
        return json.loads(config).get("chat_template")
    except (ValueError, AttributeError):
        return None


def _template_files(place: Place) -> dict[str, str]:
    paths = {"default": f"{place.folder}/{_DEFAULT_TEMPLATE}"} if _DEFAULT_TEMPLATE in place.names else {}
    others = f"{place.folder}/{_OTHER_TEMPLATES}"
    for file in sorted(storage.list_files(others)):
        if file.endswith(".jinja") and "/" not in file:
            paths[file.removesuffix(".jinja")] = f"{others}/{file}"
    return {name: text_of(storage.read_bytes(path), path).replace("\r\n", "\n") for name, path in paths.items()}


def _by_name(stated: Any) -> dict[str, str]:
    if isinstance(stated, list):
        return {each["name"]: each["template"] for each in stated}
    return {"default": stated} if isinstance(stated, str) else stated or {}
