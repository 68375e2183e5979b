"""The quick path: a template that never reads the texts is rendered once for each sequence of roles, and filled in."""

import re
from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

from tokcore.encoders.chat.conversation import Conversation
from tokcore.encoders.chat.probes import LABEL, label

_PAD = "\x1c"  # White space that no template writes. Where it is gone, the template has trimmed the text.
_BLANK = re.compile(f"({_PAD}?){LABEL}\\1")
_ROLES = frozenset(("system", "user", "assistant"))


class Form(NamedTuple):
    parts: list[str]  # What the template writes, with a blank in every second place.
    blanks: list[tuple[int, bool]]  # Each the number of a message, and whether its text is kept untrimmed.
    edges: list[tuple[int, int]]  # Each a part, and a place in it.

    def filled(self, texts: list[str]) -> tuple[str, list[int]]:
        parts = self.parts.copy()
        parts[1::2] = [texts[number] if is_whole else texts[number].strip() for number, is_whole in self.blanks]
        starts = [0, *accumulate(map(len, parts))]
        return "".join(parts), [starts[part] + at for part, at in self.edges]


def roles_and_texts(conversation: Conversation) -> tuple[tuple[str, ...], list[str]] | None:
    """None if there is more to the conversation than that, or a text is blank."""
    roles, texts = [], []
    for message in conversation.messages:
        text = message.get("content")
        if len(message) != 2 or type(text) is not str or not text or text.isspace():
            return None
        roles.append(message["role"])
        texts.append(text)
    has_more = conversation.tools or conversation.variables
    return (tuple(roles), texts) if not has_more and _ROLES.issuperset(roles) else None


def with_blanks(roles: tuple[str, ...]) -> Conversation:
    messages = [{"role": role, "content": _PAD + label(number) + _PAD} for number, role in enumerate(roles)]
    return Conversation(messages)


def form_of(text: str, edges: list[int], around: str, count: int) -> Form | None:
    """`text` is rendered from `count` messages with blanks, and `around` from the same with opaque texts."""
    found = list(_BLANK.finditer(text))
    cuts = [0, *(cut for blank in found for cut in blank.span())]
    parts = [text[start:end] for start, end in zip(cuts, [*cuts[1:], None], strict=True)]
    # A form is filled without the meter, so it may not multiply a text.
    if "".join(parts[::2]) != around or _PAD in around or len(found) > 2 * count:
        return None
    if any(blank.start() < edge < blank.end() for blank in found for edge in edges):
        return None
    holders = [bisect_right(cuts, edge) - 1 for edge in edges]
    places = [(part, edge - cuts[part]) for part, edge in zip(holders, edges, strict=True)]
    return Form(parts, [(int(blank[2]), bool(blank[1])) for blank in found], places)
