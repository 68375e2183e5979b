"""Which stretch of a rendering each assistant's message wrote, with its header and all.

A labelled copy of the conversation shows which pass of which loop writes each message. That is then looked up in the
real rendering, so no text is ever searched for. A template with no such loop must extend its text message by message.
"""

from collections.abc import Hashable
from itertools import pairwise
from typing import Any, NamedTuple

from tokcore.chat.conversation import REASONING_FIELDS, Conversation, Message, Refused, label, labels_in, texts_of
from tokcore.chat.template import Pass, Rendering, Template

_MOST_SHAPES = 4096
_RESULT = 999_999_999  # The number in the label of a tool's result that an assistant's message holds.


class Turn(NamedTuple):
    number: int  # Of the message. Of the last, where a template merges several.
    start: int
    end: int
    holes: tuple[tuple[int, int], ...] = ()  # What other messages wrote inside it: Gemma puts tools' results there.


class Layout(NamedTuple):
    turns: list[Turn]
    loop: int | None  # The loop over the messages.


class _Place(NamedTuple):
    number: int
    at: int  # Which pass of the loop.
    is_item: bool  # Whether the pass's item is the message itself.
    holes: tuple[tuple[int, int], ...]  # Each a loop and a pass.


class _Plan(NamedTuple):
    loop: int
    places: list[_Place]
    counts: dict[int, int]  # How many passes each loop that it names must make.


class Layouts:
    """Finds the layout of each rendering of one template, and remembers how for conversations of the same shape."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._plans: dict[Hashable, _Plan | None] = {}

    def of(self, conversation: Conversation, rendering: Rendering) -> Layout | None:
        """None if it is not certain."""
        shape = _shape_of(conversation)
        if shape in self._plans:
            plan = self._plans[shape]
        else:
            plan = self._planned(_with_labels(conversation))
            if shape and len(self._plans) < _MOST_SHAPES:
                self._plans[shape] = plan
        return (plan and _followed(plan, conversation, rendering)) or self._by_prefixes(conversation, rendering.text)

    def _planned(self, probe: Conversation) -> _Plan | None:
        if not (rendering := self._template.tried(probe)):
            return None
        for loop in sorted(rendering.passes):  # An outer loop comes before those inside it.
            plan = loop >= 0 and _plan_for(loop, probe, rendering)
            if plan and (layout := _followed(plan, probe, rendering)) and _is_right(layout, probe, rendering.text):
                return plan
        return None

    def _by_prefixes(self, conversation: Conversation, text: str) -> Layout | None:
        probe = _with_labels(conversation)
        try:
            probed = self._template.render(probe).text
            layout = self._grown(probe, probed)
            return self._grown(conversation, text) if layout and _is_right(layout, probe, probed) else None
        except Refused:
            return None

    def _grown(self, conversation: Conversation, text: str) -> Layout | None:
        """Renders ever longer beginnings of the conversation. None unless each extends the one before."""
        turns = []
        for number in conversation.answers():
            before, after = (self._template.render(conversation.head(size)).text for size in (number, number + 1))
            if not (text.startswith(after) and after.startswith(before)):
                return None
            turns.append(Turn(number, len(before), len(after)))
        return Layout(turns, None)


def _with_labels(conversation: Conversation) -> Conversation:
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
        message["tool_responses"] = [{"name": "probe", "response": label(_RESULT)} for _ in results]
    return message


def _shape_of(conversation: Conversation) -> tuple[Any, ...] | None:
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


def _plan_for(loop: int, probe: Conversation, rendering: Rendering) -> _Plan | None:
    text, messages, answers = rendering.text, probe.messages, set(probe.answers())
    numbers = {id(message): number for number, message in enumerate(messages)}
    places, counts, last = [], {loop: len(rendering.passes[loop])}, -1
    for at, (start, end, item) in enumerate(rendering.passes[loop]):
        is_item = id(item) in numbers
        writers = {numbers[id(item)]} if is_item else labels_in(text[start:end])
        if not writers and last + 1 in answers and _may_be_answer(item, text[start:end]):
            writers = {last + 1}  # A tool call with no content has no label.
        last = max(writers, default=last)
        if writers and writers <= answers:
            holes = _holes(rendering, (start, end, item), answers) if labels_in(text[start:end]) - answers else ()
            counts |= {inner: len(rendering.passes[inner]) for inner, _ in holes}
            places.append(_Place(max(writers), at, is_item, holes))
            answers -= writers
    return None if answers else _Plan(loop, places, counts)


def _may_be_answer(item: Any, text: str) -> bool:
    return item.get("role") == "assistant" if isinstance(item, dict) else isinstance(item, int) and bool(text.strip())


def _holes(rendering: Rendering, outer: Pass, answers: set[int]) -> tuple[tuple[int, int], ...]:
    """The passes of the outermost inner loop that writes other messages, and no answer."""
    for loop, passes in sorted(rendering.passes.items()):
        inside = {
            at: labels_in(rendering.text[a:b]) for at, (a, b, _) in enumerate(passes) if outer[0] <= a < b <= outer[1]
        }
        if loop >= 0 and any(inside.values()) and not any(found & answers for found in inside.values()):
            holes = tuple((loop, at) for at, found in inside.items() if found)
            if passes[holes[0][1]][:2] != outer[:2]:
                return holes
    return ()


def _followed(plan: _Plan, conversation: Conversation, rendering: Rendering) -> Layout | None:
    """The turns that a probe's plan gives in a rendering. None if the loops ran otherwise there."""
    passes, turns = rendering.passes, []
    for loop, count in plan.counts.items():
        if len(passes.get(loop, ())) != count:
            return None
    for number, at, is_item, holes in plan.places:
        start, end, item = passes[plan.loop][at]
        if is_item and item is not conversation.messages[number]:
            return None
        turns.append(Turn(number, start, end, holes and tuple(passes[loop][inner][:2] for loop, inner in holes)))
    return Layout(turns, plan.loop)


def _is_right(layout: Layout, probe: Conversation, text: str) -> bool:
    """Whether the turns hold answers alone, and no answer lies outside them."""
    edges = [0, *(edge for turn in layout.turns for edge in (turn.start, *sum(turn.holes, ()), turn.end)), len(text)]
    found = [labels_in(text[start:end]) for start, end in pairwise(edges)]
    answers = set(probe.answers())
    outside, inside = found[::2], found[1::2]
    return edges == sorted(edges) and all(map(answers.isdisjoint, outside)) and all(map(answers.issuperset, inside))
