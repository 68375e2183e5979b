"""Learns from a few labelled conversations what a template writes around an answer."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from tokcore.encoders.chat.conversation import Conversation
from tokcore.encoders.chat.cues import after_marker, common_start, cue_before
from tokcore.encoders.chat.fitting import Fitting
from tokcore.encoders.chat.layout import Layout, Layouts, head
from tokcore.encoders.chat.probes import dialogue, label
from tokcore.encoders.chat.refusals import Refused
from tokcore.encoders.chat.template import Rendering, Template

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
class StyleLearner:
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
