"""What is trained of each assistant's turn: all that the model would write after the generation prompt.

The cue is what a template writes to have the model answer. A turn's header is as much of the cue as the turn has.
"""

import contextlib
import re
from bisect import bisect_right
from collections.abc import Iterator, Set
from functools import cached_property
from itertools import islice
from os.path import commonprefix
from typing import NamedTuple

from tokcore.chat.conversation import Conversation, Refused, dialogue, label, not_located
from tokcore.chat.fitting import Fitting
from tokcore.chat.layout import Layout, Layouts, Turn
from tokcore.chat.sandbox import TAGGED
from tokcore.chat.template import Rendering, Template
from tokcore.chat.vocabulary import Vocabulary
from tokcore.encoders.pieces import pattern_of

_PROBES = [(*system, *("user", "assistant") * turns) for turns in (2, 1) for system in ((), ("system",))]
_BEFORE_A_TAG = re.compile(r"(?=<[^<>]*>|\[[^\[\]]*\])")
_CLOSING_TAG = re.compile(r"[<\[]/|<\w+\|>")


class _Style(NamedTuple):
    """How a template writes a plain answer."""

    cue: str  # The generation prompt, as far as the turn itself has to write it.
    is_steady: bool  # Whether that is the same for every turn.
    lead: str  # What stands before the answer in its turn.
    trailer: str  # What stands after it.
    overhang: str  # What a turn ends with that belongs to the next.
    stop: str | None  # The token that opens the next turn, where a turn has no end of its own, as in GLM.


class Turns:
    def __init__(self, template: Template, fitting: Fitting, vocabulary: Vocabulary, eos: str | None) -> None:
        self._template, self._fitting, self._vocabulary, self._eos = template, fitting, vocabulary, eos
        self._markers, self._layouts = pattern_of(vocabulary.markers), Layouts(template)

    def edges(self, conversation: Conversation, rendering: Rendering, wanted: Set[int], others: Set[int]) -> list[int]:
        """Start, end, start, end... of the stretches of the `wanted` answers. They hold nothing of the `others`."""
        find = self._tagged if self._template.has_tags else self._untagged
        edges = find(conversation, rendering, wanted, others)
        stretches = zip(edges[::2], edges[1::2], strict=True)
        return [edge for start, end in stretches if start < end for edge in (start, end)]

    def suit_any_text(self, text: str, edges: list[int]) -> bool:
        """Whether these edges hold whatever the texts are, which they do if the template wrote each cue in whole.

        Otherwise an answer that opens with <think> may supply a part of its cue.
        """
        if not edges:
            return True
        style = self._style
        return bool(style and style.is_steady and all(text.endswith(style.cue, 0, start) for start in edges[::2]))

    def _tagged(
        self, conversation: Conversation, rendering: Rendering, wanted: Set[int], others: Set[int]
    ) -> list[int]:
        text, tags, answers = rendering.text, rendering.passes.get(TAGGED, []), conversation.answers()
        if len(wanted) < len(answers):
            if layout := self._layouts.of(conversation, rendering):
                starts = [turn.start for turn in layout.turns]
                verdicts = [False, *(is_wanted for _, is_wanted in _judged(layout, conversation, wanted, others))]
                tags = [tag for tag in tags if verdicts[bisect_right(starts, tag[0])]]
            elif len(tags) == len(answers):
                tags = [tag for tag, number in zip(tags, answers, strict=True) if number in wanted]
            else:
                raise not_located("The chat template's generation tags cannot be matched with the messages")
        edges: list[int] = []
        for start, end, _ in tags:
            if start == end:
                continue
            if edges:  # The stretch before may have grown into this one.
                edges[-1] = min(edges[-1], start)
            if self._vocabulary.after_last_special(text[start:end]):  # Tags often close before the turn's end token.
                end = _after_token(self._vocabulary.special_pattern, text, end)
            edges += [start, end]
        return edges

    def _untagged(
        self, conversation: Conversation, rendering: Rendering, wanted: Set[int], others: Set[int]
    ) -> list[int]:
        layout, style, text = self._layouts.of(conversation, rendering), self._style, rendering.text
        if layout is None or style is None:
            raise not_located("The chat template does not write each answer in a place of its own")
        edges = []
        for turn, is_wanted in _judged(layout, conversation, wanted, others):
            if not is_wanted or turn.start == turn.end:
                continue
            if _is_unasked(conversation, turn):
                turn = self._without_preamble(conversation, turn, text, style)
            cue = "" if style.is_steady else self._cue_before(conversation, rendering, layout, turn)
            if not cue or text[turn.start : turn.end] == style.trailer:  # A prompt may close the turn before it.
                cue = style.cue
            if text.startswith(cue, turn.start, turn.end):
                edges.append(turn.start + len(cue))
            else:
                edges.append(turn.start + self._header(conversation, turn, text[turn.start : turn.end], cue, style))
            for start, end in turn.holes:  # The model stops by writing the token that opens the first result.
                edges += [start if start == edges[-1] else _after_token(self._markers, text, start), end]
            edges.append(max(edges[-1], self._end(conversation, turn, text, style)))
        return edges

    def _without_preamble(self, conversation: Conversation, turn: Turn, text: str, style: _Style) -> Turn:
        """Where no question comes first, an answer's pass may also write a BOS or the default system prompt."""
        messages, probed = list(conversation.messages), ""
        messages[turn.number] = {"role": "assistant", "content": label(turn.number)}
        with contextlib.suppress(Refused):
            probed = self._fitting.render(conversation.with_messages(messages))[1].text
        before, found, _ = probed.partition(label(turn.number))
        opener = next(iter(_pieces_of(style.lead)), "").strip()
        start = before.rfind(opener, turn.start) if opener else -1
        start = len(before.rstrip(" ")) if start < 0 else start
        if not found or start > turn.end or not text.startswith(before[:start]):
            raise not_located(f"Message {turn.number + 1} is an answer that the template's own opening runs into")
        return turn._replace(start=max(start, turn.start))

    def _cue_before(self, conversation: Conversation, rendering: Rendering, layout: Layout, turn: Turn) -> str:
        """What the template adds when the messages before `turn` are to be answered."""
        prompt = self._template.tried(conversation.head(turn.number), prompt=True)
        if prompt and prompt.text.startswith(rendering.text[: turn.start]):
            return prompt.text[turn.start :]
        if not prompt or layout.loop not in prompt.passes:
            return ""
        # The earlier messages look different without what follows, so only the last of them is compared.
        start, end, _ = prompt.passes[layout.loop][-1]
        before = next((rendering.text[a:b] for a, b, _ in rendering.passes[layout.loop] if a < b == turn.start), "")
        return prompt.text[start + len(before) if before and prompt.text.startswith(before, start) else end :]

    def _header(self, conversation: Conversation, turn: Turn, text: str, cue: str, style: _Style) -> int:
        """The length of the header of a turn that does not start with the whole cue."""
        if size := _shared_with(cue, text) or _shared_with(style.cue, text) or _shared_with(style.lead, text):
            return size
        marker = self._markers.match(cue.lstrip())
        opener = marker[0] if marker else cue.strip()[:1]
        previous = conversation.messages[turn.number - 1]["role"]
        goes_on = _is_unasked(conversation, turn) or previous in ("assistant", "tool")
        if not opener or (goes_on and not text.lstrip().startswith(opener)):
            return 0  # The model goes on with its turn, under no new header.
        raise not_located(f"The turn of message {turn.number + 1} does not start with the template's generation prompt")

    def _end(self, conversation: Conversation, turn: Turn, text: str, style: _Style) -> int:
        end, messages = turn.end, conversation.messages
        is_last = turn.number + 1 == len(messages)
        if style.overhang and text.endswith(style.overhang, turn.start, end):
            return end - len(style.overhang)
        if is_last and self._eos and text.startswith(self._eos, end):
            return end + len(self._eos)
        if style.stop is None:
            return end
        stop = _after_token(self._markers, text, end)
        is_header = is_last or messages[turn.number + 1]["role"] == "assistant"
        return end if is_header and text[end:stop].strip() != style.stop else stop

    @cached_property
    def _style(self) -> _Style | None:
        """It is learnt from the first probe that the template writes whole."""
        for probe in (dialogue(*roles, tools=tools) for tools in (False, True) for roles in _PROBES):
            with contextlib.suppress(Refused):
                probe, rendering = self._fitting.render(probe)
                layout = self._layouts.of(probe, rendering)
                if layout and all(label(turn.number) in rendering.text for turn in layout.turns):
                    return self._style_in(probe, rendering, layout)
        return None

    def _style_in(self, probe: Conversation, rendering: Rendering, layout: Layout) -> _Style:
        text, first, last = rendering.text, layout.turns[0], layout.turns[-1]
        first_lead, _, trailer = text[first.start : first.end].partition(label(first.number))
        last_lead, _, last_trailer = text[last.start : last.end].partition(label(last.number))
        lead = commonprefix([first_lead, last_lead]).rstrip(" ")  # noqa: RUF071
        cue = self._cue_before(probe, rendering, layout, last)
        knows_prompts = "add_generation_prompt" in self._template.names
        is_steady = layout.loop in self._template.steady_loops and bool(cue.strip() or not knows_prompts)
        if not cue.strip() and not (knows_prompts and self._has_prompt(probe.head(last.number))):
            cue = lead  # With no generation prompt, all that stands before an answer is its header.
        header, question, _ = text[first.end :].partition(label(first.number + 1))
        end = self._own_end(trailer, last_trailer, opens_next=bool(question) and not header.strip())
        stop = None if trailer.strip() else text[first.end : _after_token(self._markers, text, first.end)].strip()
        return _Style(cue, is_steady, lead, trailer, trailer[len(trailer[:end].rstrip(" ")) :], stop)

    def _has_prompt(self, probe: Conversation) -> bool:
        plain, prompted = self._template.tried(probe), self._template.tried(probe, prompt=True)
        return bool(plain and prompted and plain.text != prompted.text)

    def _own_end(self, trailer: str, last_trailer: str, opens_next: bool) -> int:
        """How much of what follows an answer ends the turn. The rest is the header of the next question."""
        if opens_next and last_trailer.strip() and trailer != last_trailer and trailer.startswith(last_trailer):
            return len(last_trailer)
        if self._eos and self._eos in trailer:
            end = trailer.index(self._eos) + len(self._eos)
        elif opens_next and trailer.strip():
            end = _after_token(self._markers, trailer, 0)
        else:
            return len(trailer)
        return len(trailer) - len(trailer[end:].lstrip("\n"))


def _is_unasked(conversation: Conversation, turn: Turn) -> bool:
    """Whether no user's message comes before the turn."""
    return not any(each["role"] == "user" for each in islice(conversation.messages, turn.number))


def _judged(
    layout: Layout, conversation: Conversation, wanted: Set[int], others: Set[int]
) -> Iterator[tuple[Turn, bool]]:
    """Each turn with whether it is wanted. Some templates write consecutive answers as one turn."""
    answers, first = conversation.answers(), 0
    for turn in layout.turns:
        stop = bisect_right(answers, turn.number)
        held, first = answers[first:stop], stop
        if not wanted.isdisjoint(held) and not others.isdisjoint(held):
            cause = f"The chat template joins message {turn.number + 1} with the answer before it"
            raise not_located(f"{cause}, and only one is trained", "Put a question between them, or train both")
        yield turn, not wanted.isdisjoint(held)


def _pieces_of(cue: str) -> list[str]:
    """A header, and then tags such as <think>."""
    return [piece for piece in _BEFORE_A_TAG.split(cue.lstrip()) if piece]


def _shared_with(cue: str, text: str) -> int:
    """How much of `cue` a turn starts with, in whole pieces."""
    pieces, size = _pieces_of(cue), len(text) - len(text.lstrip())
    if not pieces or not text.startswith(pieces[0].rstrip(), size):
        return 0
    for number, piece in enumerate(pieces):
        if not text.startswith(piece, size):
            if number > 1 and _CLOSING_TAG.match(piece):  # The cue has an empty thought. A real one is trained whole.
                return size - len(pieces[number - 1])
            return size if number else size + len(commonprefix([piece, text[size:]]))  # noqa: RUF071
        size += len(piece)
    return size


def _after_token(tokens: re.Pattern[str], text: str, start: int) -> int:
    """The end of the token that follows `start`, after any white space. `start` itself if none follows."""
    at = start
    while text[at : at + 1].isspace():
        at += 1
    token = tokens.match(text, at)
    return token.end() if token else start
