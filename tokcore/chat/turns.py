"""What is trained of each assistant's turn: all that the model would write after the generation prompt."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from tokcore.chat.conversation import Conversation, Refused, dialogue, label, not_located
from tokcore.chat.fitting import Fitting
from tokcore.chat.layout import (
    Layout,
    Layouts,
    Turn,
    after_marker,
    common_start,
    cue_before,
    first_piece,
    head,
    shared_with,
)
from tokcore.chat.sandbox import TAGGED
from tokcore.chat.template import Rendering, Template

_PROBES = [(*system, *("user", "assistant") * turns) for turns in (2, 1) for system in ((), ("system",))]


class Style(NamedTuple):
    """How a template writes a plain answer."""

    cue: str  # The generation prompt, as far as the turn itself has to write it.
    is_steady: bool  # Whether that is the same for every turn.
    lead: str  # What stands before the answer in its turn.
    trailer: str  # What stands after it.
    overhang: str  # What a turn ends with that belongs to the next.
    stop: str | None  # The token that opens the next turn, where a turn has no end of its own, as in GLM.


@dataclass
class _StyleLearner:
    """Learns from a few probes what a template writes around an answer."""

    template: Template
    fitting: Fitting
    layouts: Layouts
    markers: re.Pattern[str]
    eos: str | None

    def style(self) -> Style | None:
        for probe in (dialogue(*roles, tools=tools) for tools in (False, True) for roles in _PROBES):
            try:
                probe, rendering = self.fitting.render(probe)
            except Refused:
                continue
            layout = self.layouts.of(probe, rendering)
            if layout and all(label(turn.number) in rendering.text for turn in layout.turns):
                return self._style_in(probe, rendering, layout)
        return None

    def _style_in(self, probe: Conversation, rendering: Rendering, layout: Layout) -> Style:
        text, first, last = rendering.text, layout.turns[0], layout.turns[-1]
        cuts = [text[turn.start : turn.end].partition(label(turn.number)) for turn in (first, last)]
        lead = common_start(cuts[0][0], cuts[1][0]).rstrip(" ")
        trailer, last_trailer = (cut[2] for cut in cuts)
        cue = cue_before(self.template, probe, rendering, layout, last)
        knows_prompts = "add_generation_prompt" in self.template.names
        is_steady = layout.loop in self.template.steady_loops and bool(cue.strip() or not knows_prompts)
        if not cue.strip() and not (knows_prompts and self._has_prompt(head(probe, last.number))):
            cue = lead  # With no generation prompt, all that stands before an answer is its header.
        question = text[first.end :].partition(label(first.number + 1))
        opens_next = bool(question[1]) and not question[0].strip()
        end = self._own_end(trailer, last_trailer, opens_next)
        stop = None if trailer.strip() else text[first.end : after_marker(self.markers, text, first.end)].strip()
        return Style(cue, is_steady, lead, trailer, trailer[len(trailer[:end].rstrip(" ")) :], stop)

    def _has_prompt(self, probe: Conversation) -> bool:
        try:
            return self.template.render(probe).text != self.template.render(probe, prompt=True).text
        except Refused:
            return False

    def _own_end(self, trailer: str, last_trailer: str, opens_next: bool) -> int:
        """How much of what follows an answer ends the turn. The rest is the header of the next question."""
        if opens_next and last_trailer.strip() and trailer != last_trailer and trailer.startswith(last_trailer):
            return len(last_trailer)
        if self.eos and self.eos in trailer:
            end = trailer.index(self.eos) + len(self.eos)
        elif opens_next and trailer.strip():
            end = after_marker(self.markers, trailer, 0)
        else:
            return len(trailer)
        return len(trailer) - len(trailer[end:].lstrip("\n"))


class Turns:
    def __init__(self, template: Template, fitting: Fitting, markers: re.Pattern[str], eos: str | None) -> None:
        """`markers` finds the tokenizer's added tokens."""
        self._template, self._fitting, self._markers, self._eos = template, fitting, markers, eos
        self._layouts = Layouts(template)

    def edges(self, conversation: Conversation, rendering: Rendering, wanted: Set[int], others: Set[int]) -> list[int]:
        """Start, end, start, end... of the stretches of the `wanted` answers. They hold nothing of the `others`."""
        if self._template.has_tags:
            return self._tagged(conversation, rendering, wanted, others)
        layout, style, text = self._layouts.of(conversation, rendering), self._style, rendering.text
        if layout is None or style is None:
            raise not_located("The chat template does not write each answer in a place of its own")
        edges = []
        for turn, is_wanted in _judged(layout, conversation, wanted, others):
            if not is_wanted or turn.start == turn.end:
                continue
            if _is_unasked(conversation, turn):
                turn = self._without_preamble(conversation, turn, text, style)
            cue = "" if style.is_steady else cue_before(self._template, conversation, rendering, layout, turn)
            if not cue or text[turn.start : turn.end] == style.trailer:  # A prompt may close the turn before it.
                cue = style.cue
            if text.startswith(cue, turn.start, turn.end):
                edges.append(turn.start + len(cue))
            else:
                edges.append(turn.start + self._header(conversation, turn, text[turn.start : turn.end], cue, style))
            for start, end in turn.holes:  # The model stops by writing the token that opens the first result.
                edges += [start if start == edges[-1] else after_marker(self._markers, text, start), end]
            edges.append(max(edges[-1], self._end(conversation, turn, text, style)))
        return edges

    def suit_any_text(self, text: str, edges: list[int]) -> bool:
        """Whether these edges hold whatever the texts are, which they do if the template wrote each cue in whole.

        Otherwise an answer that opens with <think> may supply a part of its cue.
        """
        style = self._style if edges else None
        return not edges or bool(style and style.is_steady and all(text.endswith(style.cue, 0, e) for e in edges[::2]))

    def _tagged(
        self, conversation: Conversation, rendering: Rendering, wanted: Set[int], others: Set[int]
    ) -> list[int]:
        tags, answers = rendering.passes.get(TAGGED, []), conversation.answers()
        if len(wanted) < len(answers):
            if layout := self._layouts.of(conversation, rendering):
                starts = [turn.start for turn in layout.turns]
                verdicts = [False, *(is_wanted for _, is_wanted in _judged(layout, conversation, wanted, others))]
                tags = [tag for tag in tags if verdicts[bisect_right(starts, tag[0])]]
            elif len(tags) == len(answers):
                tags = [tag for tag, number in zip(tags, answers, strict=True) if number in wanted]
            else:
                raise not_located("The chat template's generation tags cannot be matched with the messages")
        return [edge for start, end, _ in tags for edge in (start, end)]

    def _without_preamble(self, conversation: Conversation, turn: Turn, text: str, style: Style) -> Turn:
        """Where no question comes first, an answer's pass may also write a BOS or the default system prompt."""
        messages = list(conversation.messages)
        messages[turn.number] = {"role": "assistant", "content": label(turn.number)}
        try:
            probed = self._fitting.render(conversation.with_messages(messages))[1].text
        except Refused:
            probed = ""
        before, found, _ = probed.partition(label(turn.number))
        opener = first_piece(style.lead)
        start = before.rfind(opener, turn.start) if opener else -1
        start = len(before.rstrip(" ")) if start < 0 else start
        if not found or start > turn.end or not text.startswith(before[:start]):
            raise not_located(f"Message {turn.number + 1} is an answer that the template's own opening runs into")
        return turn._replace(start=max(start, turn.start))

    def _header(self, conversation: Conversation, turn: Turn, text: str, cue: str, style: Style) -> int:
        """The length of the header of a turn that does not start with the whole cue."""
        if size := shared_with(cue, text) or shared_with(style.cue, text) or shared_with(style.lead, text):
            return size
        marker = self._markers.match(cue.lstrip())
        opener = marker[0] if marker else cue.strip()[:1]
        previous = conversation.messages[turn.number - 1]["role"]
        goes_on = _is_unasked(conversation, turn) or previous in ("assistant", "tool")
        if not opener or (goes_on and not text.lstrip().startswith(opener)):
            return 0  # The model goes on with its turn, under no new header.
        raise not_located(f"The turn of message {turn.number + 1} does not start with the template's generation prompt")

    def _end(self, conversation: Conversation, turn: Turn, text: str, style: Style) -> int:
        end, messages = turn.end, conversation.messages
        is_last = turn.number + 1 == len(messages)
        if style.overhang and text.endswith(style.overhang, turn.start, end):
            return end - len(style.overhang)
        if is_last and self._eos and text.startswith(self._eos, end):
            return end + len(self._eos)
        if style.stop is None:
            return end
        stop = after_marker(self._markers, text, end)
        is_header = is_last or messages[turn.number + 1]["role"] == "assistant"
        return end if is_header and text[end:stop].strip() != style.stop else stop

    @cached_property
    def _style(self) -> Style | None:
        return _StyleLearner(self._template, self._fitting, self._layouts, self._markers, self._eos).style()


def _is_unasked(conversation: Conversation, turn: Turn) -> bool:
    """Whether no user's message comes before the turn."""
    return not any(each["role"] == "user" for each in islice(conversation.messages, turn.number))


def _judged(
    layout: Layout, conversation: Conversation, wanted: Set[int], others: Set[int]
) -> Iterator[tuple[Turn, bool]]:
    """Each turn with whether it is wanted. Some templates write consecutive answers as one turn."""
    answers, first = conversation.answers(), 0
    for turn in layout.turns:
        held = answers[first : (first := bisect_right(answers, turn.number))]
        if not wanted.isdisjoint(held) and not others.isdisjoint(held):
            cause = (
                f"The chat template joins message {turn.number + 1} with the answer before it, and only one is trained"
            )
            raise not_located(cause, "Put a question between them, or train both")
        yield turn, not wanted.isdisjoint(held)
