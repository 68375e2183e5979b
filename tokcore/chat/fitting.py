"""Puts messages into the form that a template reads: templates differ on text parts, reasoning and tool calls."""

import json
import re
from dataclasses import replace
from functools import cached_property
from itertools import product

from jinja2 import UndefinedError

from tokcore.chat.conversation import (
    REASONING_FIELDS,
    ROLES,
    Conversation,
    Message,
    Refused,
    basic_role,
    dialogue,
    is_plain,
    label,
    texts_of,
    with_function,
)
from tokcore.chat.messages import as_tool
from tokcore.chat.template import Rendering, Template

Fitted = tuple[Conversation, Rendering]  # A conversation as the template took it, and what that wrote.

_CALL = {"type": "function", "id": "call00001", "function": {"name": "probe", "arguments": {"x": "y"}}}
_PROBES = {"system": ("system", "user", "assistant"), "tool": ("user", "assistant", "tool")}  # By the role to try.


class Fitting:
    def __init__(self, template: Template) -> None:
        self._template = template

    def render(self, conversation: Conversation) -> Fitted:
        conversation = self.fitted(conversation)
        try:
            given = conversation, self._template.render(conversation)
        except Refused as refusal:
            # If the template broke down, another form may suit it. If it refused on purpose, none will.
            has_broken_down = isinstance(refusal.__cause__, TypeError | UndefinedError)
            if not has_broken_down or not (others := self._in_other_forms(conversation)):
                raise
            return next(filter(_shows_calls, others), others[0])
        return given if _shows_calls(given) else next(filter(_shows_calls, self._in_other_forms(conversation)), given)

    def _in_other_forms(self, conversation: Conversation) -> list[Fitted]:
        return [(each, rendering) for each in _other_forms(conversation) if (rendering := self._template.tried(each))]

    def fitted(self, conversation: Conversation) -> Conversation:
        if not self._needs_parts and all(map(is_plain, conversation.messages)):
            return conversation
        return conversation.with_messages(list(map(self._fitted, conversation.messages)))

    def _fitted(self, message: Message) -> Message:
        content, role = message.get("content"), basic_role(message["role"])
        if isinstance(content, list) and len(texts_of(message)) == len(content) and role not in self._takes_parts:
            content = "".join(texts_of(message))
            message = message | {"content": content}
        if isinstance(content, str) and role in self._needs_parts:
            message = message | {"content": _as_parts(content)}
        reasoning = next((message[field] for field in REASONING_FIELDS if field in message), None)
        # Under the two names that transformers gives it.
        return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}

    @cached_property
    def _takes_parts(self) -> set[str]:
        """The roles for which the template writes all of a list of text parts.

        Other templates break down at such a list, read only its first part, or print it as Python does.
        """
        return {role for role in ROLES if self._shows(role, parts=2)}

    @cached_property
    def _needs_parts(self) -> set[str]:
        """The roles for which the template writes a list of text parts, but not a string."""
        return {role for role in ROLES if not self._shows(role, parts=0) and self._shows(role, parts=1)}

    def _shows(self, role: str, parts: int) -> bool:
        """Whether the template writes a content that has so many parts. With none, it is a string."""
        texts = [label(10), label(11)] if parts == 2 else [label(10) + label(11)]
        probe = dialogue(*_PROBES.get(role, ("user", "assistant")), tools=role == "tool")
        if role == "tool":
            probe.messages[1] |= {"content": "", "tool_calls": [_CALL]}
            probe.messages[2] |= {"tool_call_id": _CALL["id"]}
        own = next(each for each in probe.messages if each["role"] == role)
        own["content"] = _as_parts(*texts) if parts else texts[0]
        rendering = self._template.tried(probe)
        if not rendering and parts:  # It may take nothing but parts.
            for each in probe.messages:
                if each is not own:
                    each["content"] = _as_parts(each["content"])
            rendering = self._template.tried(probe)
        text = rendering.text if rendering else ""
        is_printed = re.search(rf"""text['"]: ['"]{label(10)}""", text)
        return label(11) in text.partition(label(10))[2] and not is_printed


def _as_parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _other_forms(conversation: Conversation) -> list[Conversation]:
    """Some templates need a content or a null beside a call, its arguments as a string, or a tool inside an object."""
    filled = [message if "content" in message else message | {"content": ""} for message in conversation.messages]
    nulled = [each | {"content": each["content"] or None} if "tool_calls" in each else each for each in filled]
    spelt = [list(map(_with_arguments_as_text, each)) for each in (filled, nulled)]
    wrapped = conversation.tools and list(map(as_tool, conversation.tools))
    forms = [conversation]
    for tools, messages in product((conversation.tools, wrapped), (conversation.messages, filled, nulled, *spelt)):
        if (other := replace(conversation, messages=messages, tools=tools)) not in forms:
            forms.append(other)
    return forms[1:]


def _with_arguments_as_text(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        given = call["function"]["arguments"]
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        calls.append(with_function(call, arguments=text))
    return message | {"tool_calls": calls} if calls else message


def _shows_calls(fitted: Fitted) -> bool:
    conversation, rendering = fitted
    calls = [call for message in conversation.messages for call in message.get("tool_calls", ())]
    return all(call["function"]["name"] in rendering.text for call in calls)
