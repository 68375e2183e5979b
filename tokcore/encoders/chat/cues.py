"""The cue is what a template writes to have the model answer. A turn's header is as much of it as the turn has."""

import re

from tokcore.encoders.chat.conversation import Conversation
from tokcore.encoders.chat.layout import Layout, Turn, head
from tokcore.encoders.chat.refusals import Refused
from tokcore.encoders.chat.template import Rendering, Template

_BEFORE_A_TAG = re.compile(r"(?=<[^<>]*>|\[[^\[\]]*\])")
_CLOSING_TAG = re.compile(r"[<\[]/|<\w+\|>")


def cue_before(template: Template, conversation: Conversation, rendering: Rendering, layout: Layout, turn: Turn) -> str:
    """What the template adds when the messages before `turn` are to be answered."""
    try:
        prompt = template.render(head(conversation, turn.number), prompt=True)
    except Refused:
        return ""
    if prompt.text.startswith(rendering.text[: turn.start]):
        return prompt.text[turn.start :]
    if layout.loop not in prompt.passes:
        return ""
    # The earlier messages look different without what follows, so only the last of them is compared.
    start, end, _ = prompt.passes[layout.loop][-1]
    before = next((rendering.text[a:b] for a, b, _ in rendering.passes[layout.loop] if a < b == turn.start), "")
    return prompt.text[start + len(before) if before and prompt.text.startswith(before, start) else end :]


def shared_with(cue: str, text: str) -> int:
    """How much of `cue` a turn starts with, in whole pieces: a header, and then tags such as <think>."""
    pieces = [piece for piece in _BEFORE_A_TAG.split(cue.lstrip()) if piece]
    size = len(text) - len(text.lstrip())
    if not pieces or not text.startswith(pieces[0].rstrip(), size):
        return 0
    for number, piece in enumerate(pieces):
        if not text.startswith(piece, size):
            if number > 1 and _CLOSING_TAG.match(piece):  # The cue has an empty thought. A real one is trained whole.
                return size - len(pieces[number - 1])
            return size if number else size + len(common_start(piece, text[size:]))
        size += len(piece)
    return size


def common_start(one: str, other: str) -> str:
    return one[: next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))]


def first_piece(header: str) -> str:
    return next(filter(None, _BEFORE_A_TAG.split(header.strip())), "").strip()


def after_marker(markers: re.Pattern[str], text: str, start: int) -> int:
    """The end of the added token that comes next but for white space. `start` if none does."""
    at = start
    while text[at : at + 1].isspace():
        at += 1
    marker = markers.match(text, at)
    return marker.end() if marker else start
