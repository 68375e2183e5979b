"""One template's way from a conversation to its text, and to the stretches of that which are trained."""

import re
from collections import Counter
from collections.abc import Set
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tokcore.encoders.chat.conversation import Conversation
from tokcore.encoders.chat.cues import after_marker
from tokcore.encoders.chat.fitting import Fitting
from tokcore.encoders.chat.forms import Form, form_of, roles_and_texts, with_blanks
from tokcore.encoders.chat.literals import Literals
from tokcore.encoders.chat.losses import Losses
from tokcore.encoders.chat.opaque import LookedAt, Opaque
from tokcore.encoders.chat.probes import dialogue
from tokcore.encoders.chat.refusals import NO_END_TOKEN, Refused
from tokcore.encoders.chat.roles import with_roles_for
from tokcore.encoders.chat.spec import ChatSpec
from tokcore.encoders.chat.template import Rendering, Template
from tokcore.encoders.chat.turns import Turns
from tokcore.encoders.chat.vocabulary import Text, Vocabulary
from tokcore.encoders.pieces import pattern_of

_MOST_FORMS = 1024


class Rendered(NamedTuple):
    text: Text
    edges: list[int]  # By turns the start and end of each stretch that is trained, or with train_on "all" that is not.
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
        plain = roles_and_texts(conversation)
        known = plain and self._forms(plain[0], conversation.untrained, conversation.prompt_count)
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
        self, roles: tuple[str, ...], untrained: frozenset[int], prompt_count: int
    ) -> tuple[Form, Counter[str]] | None:
        opaque = Conversation([{"role": role, "content": Opaque()} for role in roles])
        blanks = replace(with_blanks(roles), untrained=untrained, prompt_count=prompt_count)
        try:
            around = self._template.render(self._fitting.fitted(opaque)).text
            (text, _), edges, left_out = self._in_full(blanks)
        except (LookedAt, Refused):
            return None
        form = form_of(text, edges, around, len(roles)) if self._turns.suit_any_text(text, edges) else None
        return form and (form, left_out)


def _after_the_last(special: re.Pattern[str], text: str) -> str:
    return text[max((found.end() for found in special.finditer(text)), default=0) :]


def _with_its_end(special: re.Pattern[str], text: str, start: int, end: int) -> int:
    return after_marker(special, text, end) if _after_the_last(special, text[start:end]).strip() else end
