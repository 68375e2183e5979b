"""Renders a conversation with one template, and finds the stretches of the text that are trained."""

import contextlib
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection
from functools import lru_cache
from itertools import accumulate, count, pairwise
from typing import NamedTuple

from tokcore.chat.conversation import (
    LABEL,
    NO_END_TOKEN,
    Conversation,
    Message,
    Refused,
    dialogue,
    label,
    with_roles_for,
)
from tokcore.chat.fitting import Fitting
from tokcore.chat.losses import Losses
from tokcore.chat.meter import LookedAt, Opaque
from tokcore.chat.settings import ChatSpec
from tokcore.chat.template import Template
from tokcore.chat.turns import Turns
from tokcore.chat.vocabulary import Text, Vocabulary
from tokcore.encoders.pieces import pattern_of

_PAD = "\x1c"  # White space that no template writes. Where it is gone, the template has trimmed the text.
_BLANK = re.compile(f"({_PAD}?){LABEL}\\1")
_ROLES = frozenset(("system", "user", "assistant"))
_FIRST_BREAKER = 86_420_975_318_642_097_533
_MOST_FORMS = 1024


class Rendered(NamedTuple):
    text: Text
    edges: list[int]  # Start, end, start, end... of the trained stretches. With train_on "all", of the untrained ones.
    left_out: Counter[str]


class _Form(NamedTuple):
    """The quick path. A template that never reads the texts is rendered once for each sequence of roles.

    That gives a form with blanks, and each conversation with those roles only fills it in.
    """

    parts: list[str]  # What the template writes, with a blank in every second place.
    blanks: list[tuple[int, bool]]  # Each the number of a message, and whether its text is kept untrimmed.
    edges: list[tuple[int, int]]  # Each a part, and a place in it.
    left_out: Counter[str]

    def filled(self, texts: list[str]) -> Rendered:
        parts = self.parts.copy()
        parts[1::2] = [texts[number] if is_whole else texts[number].strip() for number, is_whole in self.blanks]
        starts = [0, *accumulate(map(len, parts))]
        return Rendered(Text("".join(parts)), [starts[part] + at for part, at in self.edges], self.left_out)


def _roles_and_texts(conversation: Conversation) -> tuple[tuple[str, ...], list[str]] | None:
    """The roles and the texts of a conversation that a form can take: it has nothing else, and no blank text."""
    roles, texts = [], []
    for message in conversation.messages:
        text = message.get("content")
        if len(message) != 2 or type(text) is not str or not text or text.isspace():
            return None
        roles.append(message["role"])
        texts.append(text)
    has_more = conversation.tools or conversation.variables
    return (tuple(roles), texts) if not has_more and _ROLES.issuperset(roles) else None


def _form_of(rendered: Rendered, around: str, count: int) -> _Form | None:
    """`rendered` is from `count` messages with blanks, and `around` from the same messages with opaque texts."""
    (text, _), edges, left_out = rendered
    found = list(_BLANK.finditer(text))
    cuts = [0, *(cut for blank in found for cut in blank.span())]
    parts = _cut_at(text, cuts[1:])
    # A form is filled without the meter, so it may not multiply a text.
    if "".join(parts[::2]) != around or _PAD in around or len(found) > 2 * count:
        return None
    if any(blank.start() < edge < blank.end() for blank in found for edge in edges):
        return None
    holders = [bisect_right(cuts, edge) - 1 for edge in edges]
    places = [(part, edge - cuts[part]) for part, edge in zip(holders, edges, strict=True)]
    return _Form(parts, [(int(blank[2]), bool(blank[1])) for blank in found], places, left_out)


class Literals:
    """Keeps the special tokens that a conversation spells apart from those that its template writes.

    Each is broken by a long number after its first character, so the template sees ordinary text. The numbers are then
    taken out of the rendering, and their places say which tokens are text.
    """

    def __init__(self, special: Collection[str]) -> None:
        self._finder, self._longest = pattern_of(special), max(map(len, special), default=0)
        self._firsts, self._lasts = (pattern_of(token[at] for token in special) for at in (0, -1))
        # A part of a token counts too, if it stands where the template or the next text could complete it.
        self._heads = {token[:size] for token in special for size in range(1, len(token))}
        self._tails = {token[at:] for token in special for at in range(1, len(token) - 1)}
        # A plain word is left alone, since templates make <|user|> from a role on purpose.
        self._cores = {token[1:-1] for token in special if len(token) > 3 and re.search(r"\W", token[1:-1])}
        self._signs = {token[at] for token in special for at in (0, -1)}

    def broken(self, conversation: Conversation) -> tuple[Conversation, str | None]:
        """The conversation, and the number that breaks its special tokens if it has any."""
        if not self._signs or not self.are_in(conversation.strings()):
            return conversation, None
        spelt = repr(conversation)
        breaker = next(str(number) for number in count(_FIRST_BREAKER, 10) if str(number) not in spelt)
        return conversation.with_strings(lambda text: breaker.join(_cut_at(text, self._places(text)))), breaker

    def are_in(self, texts: list[str]) -> bool:
        is_suspect = any(map("".join(texts).__contains__, self._signs)) or not self._cores.isdisjoint(texts)
        return is_suspect and any(map(self._places, texts))

    def mended(self, rendered: Rendered, breaker: str) -> Rendered:
        """Without the breakers, and with the places of the tokens that are to stay text."""
        parts = rendered.text.text.split(breaker)
        text, places = "".join(parts), list(accumulate(map(len, parts[:-1])))
        before = [place + number * len(breaker) for number, place in enumerate(places)]
        edges = [edge - len(breaker) * bisect_left(before, edge) for edge in rendered.edges]
        starts = {
            first.start()
            for place in places
            for first in self._firsts.finditer(text, max(0, place - self._longest), place)
            if (token := self._finder.match(text, first.start())) and token.end() > place
        }
        return Rendered(Text(text, sorted(starts)), edges, rendered.left_out)

    def _places(self, text: str) -> list[int]:
        """Where to break `text`."""
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())  # Templates trim.
        places = {
            first.end()
            for first in self._firsts.finditer(text)
            if self._finder.match(text, first.start())
            or (end - first.start() < self._longest and text[first.start() : end] in self._heads)
        }
        lasts = self._lasts.finditer(text, start, start + self._longest)
        if text in self._cores or any(text[start : last.end()] in self._tails for last in lasts):
            places.add(start + 1)
        return sorted(places)


def _cut_at(text: str, cuts: list[int]) -> list[str]:
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


class Renderer:
    def __init__(self, template: Template, vocabulary: Vocabulary, literals: Literals, chat: ChatSpec) -> None:
        self._template, self._vocabulary, self._literals, self._train_on = template, vocabulary, literals, chat.train_on
        self._fitting = Fitting(template)
        self._losses = Losses(template, chat.allow_loss)
        eos = (chat.special_tokens | chat.variables).get("eos_token")
        self._turns = Turns(template, self._fitting, vocabulary, eos)
        self._forms = lru_cache(_MOST_FORMS)(self._form)

    def sample(self) -> str:
        """What the template writes for a plain conversation. Nothing if it takes none."""
        for roles in (("system", "user", "assistant"), ("user", "assistant")):
            with contextlib.suppress(Refused):
                return self._fitting.render(dialogue(*roles))[1].text
        return ""

    def render(self, conversation: Conversation) -> Rendered:
        if plain := _roles_and_texts(conversation):
            roles, texts = plain
            form = self._forms(roles, conversation.untrained, conversation.prompt_count, conversation.awaits_answer)
            if form and not self._literals.are_in(texts):
                return form.filled(texts)
        conversation, breaker = self._literals.broken(with_roles_for(conversation, self._template.roles))
        rendered = self._in_full(conversation)
        return self._literals.mended(rendered, breaker) if breaker else rendered

    def _in_full(self, conversation: Conversation) -> Rendered:
        fitted, rendering = self._fitting.render(conversation)
        left_out, silent = self._losses.check(fitted, rendering.text)
        if conversation.awaits_answer:
            return Rendered(Text(rendering.text), [], left_out)
        answers = conversation.answers()
        first = {"assistant": conversation.prompt_count, "last": max([conversation.prompt_count, *answers]), "all": 0}
        unwanted = conversation.untrained.union(each for each in answers if each < first[self._train_on])
        wanted = set(answers) - unwanted - silent
        if self._train_on == "all":
            others = set(answers) - wanted
            edges = self._turns.edges(fitted, rendering, others, wanted) if others else []
            trained = rendering.text
        else:
            edges = self._turns.edges(fitted, rendering, wanted, unwanted - silent)
            trained = rendering.text[edges[-2] : edges[-1]] if edges else ""
        if wanted and self._lacks_end(trained, conversation.messages[max(wanted)]):
            raise Refused(
                NO_END_TOKEN,
                f"The chat template writes no special token after message {max(wanted) + 1}, so a model would never "
                "learn to stop. Give a --chat-template that ends each answer with one, such as {{ eos_token }}.",
            )
        return Rendered(Text(rendering.text), edges, left_out)

    def _lacks_end(self, trained: str, answer: Message) -> bool:
        """A model learns to stop only from a special token that is trained after an answer."""
        if not self._vocabulary.special or not (rest := self._vocabulary.after_last_special(trained)):
            return False
        if self._train_on != "all" or rest == trained.strip():
            return True
        # Where every token is trained, other things may follow the answer's end.
        return any(text.strip() and text.strip() in rest for text in Conversation([answer]).texts()[-1:])

    def _form(
        self, roles: tuple[str, ...], untrained: frozenset[int], prompt_count: int, awaits_answer: bool
    ) -> _Form | None:
        messages = [{"role": role, "content": _PAD + label(number) + _PAD} for number, role in enumerate(roles)]
        blanks = Conversation(messages, None, untrained, prompt_count, awaits_answer=awaits_answer)
        opaque = blanks.with_messages([{"role": role, "content": Opaque()} for role in roles])
        try:
            around = self._template.render(self._fitting.fitted(opaque)).text
            rendered = self._in_full(blanks)
        except (LookedAt, Refused):
            return None
        is_general = self._turns.suit_any_text(rendered.text.text, rendered.edges)
        return _form_of(rendered, around, len(roles)) if is_general else None
