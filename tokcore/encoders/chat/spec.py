"""How conversations are rendered and what is trained. It travels to workers and stands in the manifest."""

from typing import Any, Literal

import msgspec


class ChatSpec(msgspec.Struct, frozen=True):
    templates: dict[str, str]  # By name: "tool_use" serves conversations with tools, and "default" the rest.
    special_tokens: dict[str, str] = {}  # Such as bos_token, which templates read as variables.
    variables: dict[str, Any] = {}
    train_on: Literal["assistant", "last", "all"] = "assistant"
    date: str = "2025-01-01"  # What a template takes for today.
    as_chat: bool = False  # Whether a prompt and a completion that are strings go through the template too.
    allow_loss: tuple[str, ...] = ()  # The kinds of part that the template may leave out.
