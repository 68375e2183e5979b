"""A phrase as regular expressions for Arrow, which match it in any case and with any spacing.

Only between two letters or digits does it matter whether there is white space. Tokenizers add and remove it elsewhere.
"""

import contextlib
import re
import unicodedata

import pyarrow as pa
import pyarrow.compute as pc
import regex

from tokcore.core.errors import UsageError
from tokcore.core.ragged import Ragged
from tokcore.core.words import SPACES
from tokcore.encoders.engine import Engine, UnencodableText
from tokcore.encoders.spelling import MARKER, Speller

_LONGEST = 1000  # Characters.
_SPACE = f"[{SPACES.replace(MARKER.decode(), '')}]"  # No phrase reaches across a special token.
_UNIT = re.compile(r"(\s*)([sS]{2}|\S)")
_UNSPACED = "".join(rf"\p{{scx={each}}}" for each in ("Han", "Hira", "Kana", "Thai", "Lao", "Khmer", "Myanmar"))
_IN_A_WORD = regex.compile(rf"(?![{_UNSPACED}])[\p{{L}}\p{{N}}]")
# In Latin-1, which is how Arrow matches bytes: what a cut has left of a character.
_CUT_END, _CUT_START = r"(?:[\xc0-\xff]|[\xe0-\xff][\x80-\xbf]|[\xf0-\xff][\x80-\xbf]{2})$", r"^[\x80-\xbf]"


class Phrase:
    """Its methods take texts as large binary arrays, which may have invalid UTF-8."""

    def __init__(self, text: str, engine: Engine | None, speller: Speller) -> None:
        if len(text) > _LONGEST:
            raise UsageError(f"The phrase has {len(text):,} characters, and the limit is {_LONGEST:,}. Give a part.")
        if any(unicodedata.category(each) == "Cs" for each in text) or not text.split():
            raise UsageError("The phrase is blank, or is not UTF-8. Give some words.")
        self.size, self.tokens, forms = len(text.encode()), 0, [_pieces(text)]
        if engine:  # A tokenizer may take off accents, or leave punctuation out.
            ids = _ids_of(text, engine)
            self.tokens = len(ids.values)
            forms.append(_pieces(speller.text_of(ids).values.tobytes().decode(errors="ignore")))
        self._forms = list({"".join(each).lower(): each for each in forms if each}.values())

    def is_in(self, texts: pa.Array) -> pa.Array:
        return _match(texts, list(map("".join, self._forms)))

    def starts_in(self, texts: pa.Array) -> pa.Array:
        """The first byte of each text's first match."""
        if not texts:  # Arrow would still compile the pattern.
            return pa.array([], pa.int64())
        return pc.find_substring_regex(texts.view(pa.large_string()), _either(list(map("".join, self._forms))))

    def may_begin_at_the_end_of(self, texts: pa.Array) -> pa.Array:
        ending = f"{_SPACE}*$"
        patterns = [first + "".join(f"(?:{each}|{ending})" for each in rest) + ending for first, *rest in self._forms]
        return pc.or_(_match(texts, patterns), pc.match_substring_regex(texts, _CUT_END))

    def may_end_at_the_start_of(self, texts: pa.Array) -> pa.Array:
        start = f"^{_SPACE}*"
        patterns = ["^" + "".join(f"(?:{each}|{start})" for each in rest) + last for *rest, last in self._forms]
        return pc.or_(_match(texts, patterns), pc.match_substring_regex(texts, _CUT_START))


def _either(patterns: list[str]) -> str:
    return f"(?i:{'|'.join(patterns)})"


def _match(texts: pa.Array, patterns: list[str]) -> pa.Array:
    return pc.match_substring_regex(texts.view(pa.large_string()), _either(patterns))


def _pieces(text: str) -> list[str]:
    """A pattern for each character, and for each gap between two that can have white space."""
    pieces, before = [], ""
    for space, unit in _UNIT.findall(unicodedata.normalize("NFC", text)):
        if _IN_A_WORD.match(before) and _IN_A_WORD.match(unit):
            pieces += [f"{_SPACE}+"] if space else []
        elif before:
            pieces.append(f"{_SPACE}*")
        # The library's own folding knows only one character for another.
        others = {unicodedata.normalize("NFD", unit), unit.casefold(), *("ß" if unit.lower() == "ss" else "")}
        forms = [re.escape(each) for each in (unit, *sorted(others - {unit, unit.lower()}))]
        pieces.append(f"(?:{'|'.join(forms)})" if forms[1:] else forms[0])
        before = unit
    return pieces


def _ids_of(text: str, engine: Engine) -> Ragged:
    for each in (text, text.lower(), text.capitalize()):
        with contextlib.suppress(UnencodableText):
            ids, unknown = engine.encode_bare(pa.array([each])), engine.markers.unknown
            if not ((unknown.start <= ids.values) & (ids.values < unknown.stop)).any():
                return ids
    raise UsageError(
        "The dataset's tokenizer has no token for some of the phrase, so its ids cannot show whether a document had "
        "that. Leave out the rare characters or words."
    )
