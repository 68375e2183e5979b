"""Conversations whose texts are labels, which show where a template puts each message."""

import re
from typing import Any

from tokcore.encoders.chat.conversation import REASONING_FIELDS, Conversation, Message, texts_of

LABEL = r"70519([0-9]{1,9})91507"  # Digits come through escaping and changes of case as they are.
RESULT = 999_999_999  # The number in the label of a tool's result that an assistant's message holds.

TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "Probes.",
        "parameters": {
            "type": "object",
            "properties": {"x": {"type": "string", "description": "X."}},
            "required": ["x"],
        },
    },
}
CALL = {"type": "function", "id": "call00001", "function": {"name": "probe", "arguments": {"x": "y"}}}


def label(number: int) -> str:
    return f"70519{number}91507"


def labels_in(text: str) -> set[int]:
    return set(map(int, re.findall(LABEL, text)))


def labelled(conversation: Conversation) -> Conversation:
    """The same conversation, with each message's number for its texts. An empty answer stays empty."""
    messages = [_labelled(message, label(number)) for number, message in enumerate(conversation.messages)]
    return conversation.with_messages(messages)


def _labelled(message: Message, text: str) -> Message:
    message = message | {field: text for field in REASONING_FIELDS if message.get(field)}
    content = message.get("content")
    if isinstance(content, list) and texts_of(message):
        message["content"] = [part | {"text": text} for part in content]
    elif content or message["role"] != "assistant":
        message["content"] = text
    if isinstance(results := message.get("tool_responses"), list):  # Gemma's own form.
        message["tool_responses"] = [{"name": "probe", "response": label(RESULT)} for _ in results]
    return message


def shape_of(conversation: Conversation) -> tuple[Any, ...] | None:
    """Equal for conversations that are the same once labelled. None if that is not quick to tell."""
    if conversation.tools or conversation.variables:
        return None
    shape = []
    for message in conversation.messages:
        content = message.get("content")
        if type(content) is not str:
            return None
        if len(message) == 2:
            shape.append(message["role"] if content else (message["role"],))
        elif message.keys() <= {"role", "content", *REASONING_FIELDS}:
            shape.append((message["role"], *((key, bool(value)) for key, value in message.items())))
        else:
            return None
    return tuple(shape)


def dialogue(*roles: str, tools: bool = False) -> Conversation:
    messages = [{"role": role, "content": label(number)} for number, role in enumerate(roles)]
    return Conversation(messages, [TOOL] if tools else None)
