"""Puts messages into the form that a template reads: templates differ on text parts, reasoning and tool calls."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product

from jinja2 import UndefinedError

from tokcore.chat.conversation import (
    CALL,
    REASONING_FIELDS,
    ROLES,
    TOOL,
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


class Fitting:
    def __init__(self, template: Template) -> None:
        self._template = template

    def render(self, conversation: Conversation) -> tuple[Conversation, Rendering]:
        """The conversation as the template took it, and what that wrote."""
        conversation = self.fitted(conversation)
        found, failure = [], None
        try:
            found.append((conversation, self._template.render(conversation)))
        except Refused as refusal:
            # If the template broke down, another form may suit it. If it refused on purpose, none will.
            if not isinstance(refusal.__cause__, TypeError | UndefinedError):
                raise
            failure = refusal
        if found and _shows_calls(conversation, found[0][1].text):
            return found[0]
        found += ((other, rendering) for other in _other_forms(conversation) if (rendering := self._tried(other)))
        if failure and not found:
            raise failure
        return next((each for each in found if _shows_calls(each[0], each[1].text)), found[0])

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
            message = message | {"content": [{"type": "text", "text": content}]}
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
        roles = {"system": ("system", "user", "assistant"), "tool": ("user", "assistant", "tool")}
        probe = dialogue(*roles.get(role, ("user", "assistant")))
        if role == "tool":
            probe.tools = [TOOL]
            probe.messages[1] |= {"content": "", "tool_calls": [CALL]}
            probe.messages[2] |= {"tool_call_id": CALL["id"]}
        for message in probe.messages:
            if message["role"] == role:
                message["content"] = [{"type": "text", "text": text} for text in texts] if parts else texts[0]
        rendering = self._tried(probe)
        if not rendering and parts:  # It may take nothing but parts.
            for message in probe.messages:
                if isinstance(message["content"], str):
                    message["content"] = [{"type": "text", "text": message["content"]}]
            rendering = self._tried(probe)
        text = rendering.text if rendering else ""
        between = text.partition(label(10))[2].partition(label(11))
        return bool(between[1]) and not re.search(rf"""text['"]: ['"]{label(10)}""", text)

    def _tried(self, conversation: Conversation) -> Rendering | None:
        try:
            return self._template.render(conversation)
        except Refused:
            return None


def _other_forms(conversation: Conversation) -> Iterator[Conversation]:
    """Some templates need a content or a null beside a call, its arguments as a string, or a tool inside an object."""
    filled = [message if "content" in message else message | {"content": ""} for message in conversation.messages]
    nulled = [each | {"content": each["content"] or None} if "tool_calls" in each else each for each in filled]
    forms = [
        conversation.messages,
        filled,
        nulled,
        *(list(map(_with_arguments_as_text, each)) for each in (filled, nulled)),
    ]
    wrapped = conversation.tools and list(map(as_tool, conversation.tools))
    tried = [conversation]
    for tools, messages in product((conversation.tools, wrapped), forms):
        if (other := replace(conversation, messages=messages, tools=tools)) not in tried:
            tried.append(other)
            yield other


def _with_arguments_as_text(message: Message) -> Message:
    calls = [
        call if isinstance(given, str) else with_function(call, arguments=json.dumps(given, ensure_ascii=False))
        for call in message.get("tool_calls", ())
        for given in [call["function"]["arguments"]]
    ]
    return message | {"tool_calls": calls} if calls else message


def _shows_calls(conversation: Conversation, text: str) -> bool:
    calls = [call for message in conversation.messages for call in message.get("tool_calls", ())]
    return all(call["function"]["name"] in text for call in calls)
