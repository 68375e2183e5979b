"""Renders a conversation with one template, and finds the stretches of the text that are trained."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Set
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, count
from typing import Any, NamedTuple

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
from tokcore.chat.layout import after_marker
from tokcore.chat.losses import Losses
from tokcore.chat.meter import LookedAt, Opaque
from tokcore.chat.settings import ChatSpec
from tokcore.chat.template import Rendering, Template
from tokcore.chat.turns import Turns
from tokcore.chat.vocabulary import Text, Vocabulary
from tokcore.encoders.pieces import pattern_of

_PAD = "\x1c"  # White space that no template writes. Where it is gone, the template has trimmed the text.
_BLANK = re.compile(f"({_PAD}?){LABEL}\\1")
_ROLES = frozenset(("system", "user", "assistant"))

_FIRST_BREAKER = 86_420_975_318_642_097_533

_MOST_FORMS = 1024


class _Form(NamedTuple):
    """The quick path. A template that never reads the texts is rendered once for each sequence of roles.

    That gives a form with blanks, and each conversation with those roles only fills it in.
    """

    parts: list[str]  # What the template writes, with a blank in every second place.
    blanks: list[tuple[int, bool]]  # Each the number of a message, and whether its text is kept untrimmed.
    edges: list[tuple[int, int]]  # Each a part, and a place in it.

    def filled(self, texts: list[str]) -> tuple[str, list[int]]:
        parts = self.parts.copy()
        parts[1::2] = [texts[number] if is_whole else texts[number].strip() for number, is_whole in self.blanks]
        starts = [0, *accumulate(map(len, parts))]
        return "".join(parts), [starts[part] + at for part, at in self.edges]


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


def _with_blanks(roles: tuple[str, ...]) -> list[Message]:
    return [{"role": role, "content": _PAD + label(number) + _PAD} for number, role in enumerate(roles)]


def _form_of(text: str, edges: list[int], around: str, count: int) -> _Form | None:
    """The form, if there can be one.

    `text` is rendered from `count` messages with blanks, and `around` from the same messages with opaque texts.
    """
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
    return _Form(parts, [(int(blank[2]), bool(blank[1])) for blank in found], places)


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
        whole = [conversation.messages, conversation.tools, conversation.variables]
        if not self._signs or not self.are_in(_strings_in(whole, [])):
            return conversation, None
        spelt = repr(whole)
        breaker = next(str(number) for number in count(_FIRST_BREAKER, 10) if str(number) not in spelt)
        messages, tools, variables = self._broken(whole, breaker)
        return replace(conversation, messages=messages, tools=tools, variables=variables), breaker

    def are_in(self, texts: list[str]) -> bool:
        is_suspect = any(map("".join(texts).__contains__, self._signs)) or not self._cores.isdisjoint(texts)
        return is_suspect and any(map(self._places, texts))

    def mended(self, text: str, edges: list[int], breaker: str) -> tuple[str, list[int], list[int]]:
        """The text without breakers, where `edges` lie in that, and where the tokens start that are to stay text."""
        parts = text.split(breaker)
        text, places = "".join(parts), list(accumulate(map(len, parts[:-1])))
        before = [place + number * len(breaker) for number, place in enumerate(places)]
        edges = [edge - len(breaker) * bisect_left(before, edge) for edge in edges]
        starts = {
            first.start()
            for place in places
            for first in self._firsts.finditer(text, max(0, place - self._longest), place)
            if (token := self._finder.match(text, first.start())) and token.end() > place
        }
        return text, edges, sorted(starts)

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

    def _broken(self, value: Any, breaker: str) -> Any:
        if isinstance(value, str):
            places = self._places(value)
            return breaker.join(value[a:b] for a, b in zip([0, *places], [*places, None], strict=True))
        if isinstance(value, dict):
            return {self._broken(key, breaker): self._broken(each, breaker) for key, each in value.items()}
        return [self._broken(each, breaker) for each in value] if isinstance(value, list) else value


def _strings_in(values: Any, found: list[str]) -> list[str]:
    for value in values:
        if isinstance(value, str):
            found.append(value)
        elif isinstance(value, dict):
            found += value
            _strings_in(value.values(), found)
        elif isinstance(value, list):
            _strings_in(value, found)
    return found


class Rendered(NamedTuple):
    text: Text
    edges: list[int]  # Start, end, start, end... of the trained stretches. With train_on "all", of the untrained ones.
    left_out: Counter[str]


class Renderer:
    def __init__(self, template: Template, vocabulary: Vocabulary, literals: Literals, chat: ChatSpec) -> None:
        self._template, self._literals, self._train_on = template, literals, chat.train_on
        self._fitting = Fitting(template)
        self._losses = Losses(template, chat.allow_loss)
        eos = (chat.special_tokens | chat.variables).get("eos_token")
        self._turns = Turns(template, self._fitting, pattern_of(vocabulary.markers), eos)
        self._special = pattern_of(vocabulary.special) if vocabulary.special else None
        self._forms = lru_cache(_MOST_FORMS)(self._form)

    def sample(self) -> str:
        """What the template writes for a plain conversation. Nothing if it takes none."""
        for roles in (("system", "user", "assistant"), ("user", "assistant")):
            try:
                return self._fitting.render(dialogue(*roles))[1].text
            except Refused:
                continue
        return ""

    def render(self, conversation: Conversation) -> Rendered:
        plain = _roles_and_texts(conversation)
        known = plain and self._forms(
            plain[0], conversation.untrained, conversation.prompt_count, conversation.awaits_answer
        )
        if plain and known and not self._literals.are_in(plain[1]):
            text, edges = known[0].filled(plain[1])
            return Rendered(Text(text), edges, known[1])
        conversation, breaker = self._literals.broken(with_roles_for(conversation, self._template.roles))
        rendered = self._in_full(conversation)
        if breaker is None:
            return rendered
        text, edges, literals = self._literals.mended(rendered.text.text, rendered.edges, breaker)
        return Rendered(Text(text, literals), edges, rendered.left_out)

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
            edges = self._edges(fitted, rendering, others, wanted) if others else []
            trained = rendering.text
        else:
            edges = self._edges(fitted, rendering, wanted, unwanted - silent)
            trained = rendering.text[edges[-2] : edges[-1]] if edges else ""
        if wanted and trained:
            self._require_end(trained, conversation, max(wanted))
        return Rendered(Text(rendering.text), edges, left_out)

    def _edges(self, fitted: Conversation, rendering: Rendering, wanted: Set[int], others: Set[int]) -> list[int]:
        edges = self._turns.edges(fitted, rendering, wanted, others)
        stretches = [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]
        if self._special and self._template.has_tags:  # Tags often close before the token that ends the turn.
            limits = [*(start for start, _ in stretches[1:]), len(rendering.text)]
            stretches = [
                (start, min(limit, _with_its_end(self._special, rendering.text, start, end)))
                for (start, end), limit in zip(stretches, limits, strict=False)
            ]
        return [edge for stretch in stretches for edge in stretch]

    def _require_end(self, trained: str, conversation: Conversation, number: int) -> None:
        """A model learns to stop only from a special token that is trained after an answer."""
        if self._special is None or not (rest := _after_the_last(self._special, trained).strip()):
            return
        last_words = Conversation([conversation.messages[number]]).texts()[-1:]
        # Where every token is trained, other things may follow the answer's end.
        if (
            self._train_on != "all"
            or rest == trained.strip()
            or any(each.strip() in rest for each in last_words if each.strip())
        ):
            raise Refused(
                NO_END_TOKEN,
                f"The chat template writes no special token after message {number + 1}, so a model would never learn "
                "to stop. Give a --chat-template that ends each answer with one, such as {{ eos_token }}.",
            )

    def _form(
        self, roles: tuple[str, ...], untrained: frozenset[int], prompt_count: int, awaits_answer: bool
    ) -> tuple[_Form, Counter[str]] | None:
        blanks = Conversation(_with_blanks(roles), None, untrained, prompt_count, awaits_answer=awaits_answer)
        opaque = blanks.with_messages([{"role": role, "content": Opaque()} for role in roles])
        try:
            around = self._template.render(self._fitting.fitted(opaque)).text
            (text, _), edges, left_out = self._in_full(blanks)
        except (LookedAt, Refused):
            return None
        form = _form_of(text, edges, around, len(roles)) if self._turns.suit_any_text(text, edges) else None
        return form and (form, left_out)


def _after_the_last(special: re.Pattern[str], text: str) -> str:
    return text[max((found.end() for found in special.finditer(text)), default=0) :]


def _with_its_end(special: re.Pattern[str], text: str, start: int, end: int) -> int:
    """The end of a stretch, moved past the special token that follows unless the stretch ends in one."""
    return after_marker(special, text, end) if _after_the_last(special, text[start:end]).strip() else end
