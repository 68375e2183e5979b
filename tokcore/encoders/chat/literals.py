"""Keeps the special tokens that a conversation spells apart from those that its template writes.

Each is broken by a long number after its first character, so the template sees ordinary text. The numbers are then
taken out of the rendering, and their places say which tokens are text.
"""

import re
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate, count
from typing import Any

from tokcore.encoders.chat.conversation import Conversation
from tokcore.encoders.pieces import pattern_of

_FIRST_BREAKER = 86_420_975_318_642_097_533


class Literals:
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
