"""Finds what a template leaves out of a conversation. It knows no template, and looks only at what one writes.

Each part is looked for twice. A copy of the conversation with a label in place of each part shows what the template
never writes, however short or common its text. The real rendering shows what the template cuts out of a text.
"""

import json
import re
from collections import Counter
from collections.abc import Collection
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from tokcore.chat.conversation import (
    ARGUMENT,
    CONTENT,
    DATA,
    PART_LOST,
    REASONING,
    Conversation,
    Message,
    Refused,
    basic_role,
    holds_data,
    label,
    labels_in,
    not_located,
    quoted,
    with_function,
)
from tokcore.chat.sandbox import TAGGED
from tokcore.chat.template import Template

# The kinds of part, as --allow-loss and the counts name them, each with what a message calls it.
_KINDS = {
    "tool_call": "the tool call",
    "message": "the text",
    "tool_result": "the tool's result",
    REASONING: "the reasoning",
    "system": "the system prompt",
    "tools": "the tools",
    "template_vars": "the chat_template_kwargs",
}
_NEVER_ALLOWED = ("tool_call", "message", "tool_result")
_KIND_OF_ROLE = {"system": "system", "tool": "tool_result"}
_KIND_OF_KEY = {"function_calls": "tool_call", "tool_responses": "tool_result", "functions": "tools", "tools": "tools"}
_OPENS_THOUGHT, _CLOSES_THOUGHT = r"<(?:\w+:)?think(?:ing)?>|\[THINK\]", r"</(?:\w+:)?think(?:ing)?>|\[/THINK\]"
_THOUGHT = re.compile(rf"(\s*+(?:{_OPENS_THOUGHT})?)(.*)({_CLOSES_THOUGHT})(.*)", re.DOTALL)
_MOST_PROBES, _LONGEST_KEPT_PROBE = 4096, 2048


class _Part(NamedTuple):
    kind: str
    number: int | None  # Of its message.
    text: str  # Empty where the template may write it in any way it likes.


class Outcome(NamedTuple):
    left_out: Counter[str]  # The parts that may be lost and were, by kind. Those of one message count once.
    silent: frozenset[int]  # The answers of which nothing is in the rendering.


class Losses:
    def __init__(self, template: Template, allowed: Collection[str]) -> None:
        self._template, self._allowed = template, allowed
        # A template may take its own switches and tags out of a text, such as /no_think or </think>.
        self._own_words = frozenset(re.findall(r"/(\w+)", template.source))
        self._remembered = lru_cache(_MOST_PROBES)(self._labels_shown)

    def check(self, conversation: Conversation, text: str) -> Outcome:
        """Refuses a conversation unless `text`, its rendering, has all of it but what may be lost."""
        probe, parts = _with_labels(conversation)
        spelt = json.dumps([probe.messages, probe.tools, probe.variables])
        labels = (self._remembered if len(spelt) <= _LONGEST_KEPT_PROBE else self._labels_shown)(spelt)
        shown, tagged = labels or (_often_enough(parts, text), range(len(parts)))
        written = _Written(text, self._own_words)
        lost, kept = set[tuple[str, int | None]](), set[tuple[str, int | None]]()
        for number, part in enumerate(parts):
            (kept if number in shown and written.has(part.text) else lost).add((part.kind, part.number))
            if part.kind == "tool_call" and number in shown and number not in tagged:
                cause = "The chat template writes a tool call outside its {% generation %} tags"
                raise not_located(cause, "Move the tags, or take them out, in a --chat-template")
        if any(value and name not in self._template.names for name, value in conversation.variables.items()):
            lost.add(("template_vars", None))
        if forbidden := [each for each in lost if not self._may_lose(conversation, *each)]:
            raise _refusal(conversation, *min(forbidden, key=lambda each: (list(_KINDS).index(each[0]), each[1] or 0)))
        speaking = {number for _, number in kept}
        return Outcome(Counter(kind for kind, _ in lost), frozenset(conversation.answers()).difference(speaking))

    def _may_lose(self, conversation: Conversation, kind: str, number: int | None) -> bool:
        """Many models are shown no thoughts of earlier answers, so their templates drop those by design."""
        if kind != REASONING or number is None or kind in self._allowed:
            return kind in self._allowed
        return any(each["role"] in ("user", "assistant") for each in conversation.messages[number + 1 :])

    def _labels_shown(self, probe: str) -> tuple[Collection[int], Collection[int]] | None:
        """The labels in a probe's rendering, and those of them inside generation tags, if the template has any."""
        messages, tools, variables = json.loads(probe)
        if not (rendering := self._template.tried(Conversation(messages, tools, variables=variables))):
            return None
        shown, tags = labels_in(rendering.text), rendering.passes.get(TAGGED, [])
        tagged = labels_in(" ".join(rendering.text[start:end] for start, end, _ in tags))
        return shown, tagged if self._template.has_tags else shown


def _often_enough(parts: list[_Part], rendering: str) -> set[int]:
    """For a template that refuses labels: the parts that are in the rendering as often as in the conversation."""
    said = " ".join(part.text for part in parts)
    texts = (part.text.strip() for part in parts)
    return {number for number, text in enumerate(texts) if text and rendering.count(text) >= said.count(text)}


def _refusal(conversation: Conversation, kind: str, number: int | None) -> Refused:
    where = "" if number is None else f" of message {number + 1}, from {quoted(conversation.messages[number]['role'])}"
    cure = "Give a --chat-template that writes it"
    cure += ", or remove such records" if kind in _NEVER_ALLOWED else f", or train without it by --allow-loss {kind}"
    return Refused(PART_LOST, f"The chat template leaves out {_KINDS[kind]}{where}. {cure}.")


def _with_labels(conversation: Conversation) -> tuple[Conversation, list[_Part]]:
    """A probe, and the parts that its labels number. A blank text stays blank, and is no part."""
    parts: list[_Part] = []

    def label_of(kind: str, number: int | None, text: str = "") -> str:
        part = _Part(kind, number, text)
        if kind != REASONING or parts[-1:] != [part]:  # One thought stands under each of the keys that templates read.
            parts.append(part)
        return label(len(parts) - 1)

    def for_text(text: str, place: str, number: int) -> str:
        role = basic_role(conversation.messages[number]["role"])
        if place == DATA or not text.strip():
            return text
        if place == CONTENT and role == "assistant" and (found := _THOUGHT.match(text)):
            return found[1] + for_text(found[2], REASONING, number) + found[3] + for_text(found[4], place, number)
        kind = {REASONING: REASONING, ARGUMENT: "tool_call"}.get(place) or _KIND_OF_ROLE.get(role, "message")
        return label_of(kind, number, text)

    def for_data(value: Any, kind: str, number: int) -> Any:
        text = label_of(kind, number)
        entry = {"name": text, "response": text}
        return entry if isinstance(value, dict) else [entry] if isinstance(value, list) else text

    def for_call(call: dict[str, Any], number: int) -> dict[str, Any]:
        name = call["function"]["name"]
        return with_function(call, name=name + label_of("tool_call", number, name))

    def for_message(message: Message, number: int) -> Message:
        if holds_data(message):
            message["content"] = for_data(message["content"], "tool_result", number)
        for key, kind in _KIND_OF_KEY.items():
            if message.get(key):
                message[key] = for_data(message[key], kind, number)
        if "tool_calls" in message:
            message["tool_calls"] = [for_call(call, number) for call in message["tool_calls"]]
        return message

    def for_tool(tool: dict[str, Any]) -> dict[str, Any]:
        function = tool["function"] if isinstance(tool.get("function"), dict) else tool
        name = str(function.get("name", ""))
        name += label_of("tools", None, name)
        return tool | {"name": name} if function is tool else with_function(tool, name=name)

    probe = conversation.changed(for_text)
    probe.messages = [for_message(each, number) for number, each in enumerate(probe.messages)]
    probe.tools = probe.tools and list(map(for_tool, probe.tools))
    return probe, parts


def _words_in(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


class _Written:
    """A rendering, in which a text may be trimmed, escaped, indented or in another case."""

    def __init__(self, text: str, own_words: frozenset[str]) -> None:
        self._text, self._own_words = text, own_words
        self._reached = 0

    def has(self, text: str) -> bool:
        text = text.strip()
        # The parts mostly come in order, so a long conversation is searched only once.
        if (found := self._text.find(text, self._reached)) >= 0:
            self._reached = found
            return True
        if text in self._text:
            return True
        unseen = set(_words_in(text)) - self._own_words - self._words
        return all(word in self._unescaped for word in unseen)  # It may be joined to a word beside it.

    @cached_property
    def _unescaped(self) -> str:
        unescaped = re.sub(r"(?:\\u[0-9a-f]{4})+|\\[nrtbf]", lambda found: json.loads(f'"{found[0]}"'), self._text)
        return f"{self._text} {unescaped}".casefold()

    @cached_property
    def _words(self) -> frozenset[str]:
        return frozenset(_words_in(self._unescaped))
