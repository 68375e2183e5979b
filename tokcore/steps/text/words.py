"""The words and sentences of texts, in the manner of spaCy's English tokenizer. A punctuation mark is a word too.

Between two spaces, marks are taken off both ends until an exception or no mark is left. What remains is cut at the
marks within it, unless it is a web or e-mail address.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from itertools import product
from string import ascii_lowercase
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy import ndarray as Array

from tokcore.core.blocks import Block
from tokcore.core.jit import inlined, kernel, u
from tokcore.steps.text.spans import (
    ALONE,
    CURRENCY,
    DIGIT,
    ENDS_SENTENCE,
    HYPHEN,
    LETTER,
    LOWER,
    NOT_PUNCTUATION,
    PREFIX,
    QUOTE,
    SPACE,
    SUFFIX,
    TRAILING,
    UPPER,
    Spans,
    Texts,
)

_LONGEST_KEY = 9  # At seven bits a character, this many fit in one number.
_SLOTS = 8191

# The English words that the rules would get wrong.
_ABBREVIATIONS = """
    Mr Mrs Ms Messrs Dr Prof Jr Adm Gen Gov Rep Rev Sen St Mt Ph.D Bros Co co Corp Inc Ltd
    a.m p.m e.g E.g E.G i.e I.e I.E vs v.s Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec
    Ak Ala Ariz Ark Calif Colo Conn Del Fla Ga Ia Id Ill Ind Kan Kans Ky La Mass Md Mich Minn Miss Mo Mont Neb Nebr Nev
    Okla Ore Pa Tenn Va Wash Wis D.C N.C N.D N.H N.J N.M N.Y S.C"""
_KEPT_WHOLE = """
    and/or w/o C++ 's 'S 'd 'll 're 'em 'bout 'cause 'Cause '' doin' goin' havin' lovin' nothin' somethin' ol'
    :) :)) :))) :-) :-)) :( :(( :-( ;) ;-) (: ): :D :-D ;D :P :-P :p :-p :O :o :/ :-/ :| :] :* :'( :0 :1 :3 :>
    =) =( =D =/ 8) 8-) <3 ^_^ -_- >.<"""
_CONTRACTIONS = {
    "i": "'m 'd 'll 've",
    "you we they these those": "'d 'll 're 've",
    "he she it this that": "'d 'll 's",
    "who what when where why how there": "'d 'll 're 's 've",
    "let": "'s",
    "could might must should would": "n't 've",
    "ai are ca dare did do does had has have is may need ought sha was were wo": "n't",
}
_UNITS = "km m dm cm mm nm ha yd in ft kg g mg t lb oz kmh mph hPa Pa mbar kb KB mb MB gb GB tb TB K M G T"

_DOT, _COMMA, _PLUS, _MINUS, _PERCENT, _APOSTROPHE, _AT, _COLON, _SLASH, _UNDERSCORE = b".,+-%'@:/_"
_S, _BETWEEN_DIGITS, _BEFORE_LETTERS, _STARTS_PATH = (tuple(each) for each in (b"sS", b"+-*^", b":<>=/", b"/?#"))
_LONGEST_UNIT = 4

_WORTH_HANDING_ON = 0.6  # Of the words. With fewer left, splitting them again is quicker than judging them all.
_handed_on = threading.local()


class SplitTexts(NamedTuple):
    """The words of some texts, which may lie among those of others that an earlier step has dropped."""

    words: Spans
    rows: Array  # Which of `words.texts` are the ones asked for.

    def filtered(self, block: Block, faults: Mapping[str, Array], drop: Callable[[Block, Any], Block]) -> Block:
        """Has `drop` drop the faulty texts, and keeps the others' words for the next step on this thread."""
        kept = drop(block, {rule: fault[self.rows] for rule, fault in faults.items()})
        rows = self.rows[~np.any(list(faults.values()), axis=0)[self.rows]]
        if self.words.counts[rows].sum() > _WORTH_HANDING_ON * len(self.words.starts):
            _handed_on.known = kept.texts, SplitTexts(self.words, rows)
        return kept


def split(strings: pa.Array) -> SplitTexts:
    """Takes the words from the step before, if that left these very texts."""
    known, _handed_on.known = getattr(_handed_on, "known", None), None
    return known[1] if known and known[0].equals(strings) else SplitTexts(words_of(strings), np.arange(len(strings)))


def words_of(strings: pa.Array) -> Spans:
    texts = Texts(strings)
    cuts = np.zeros(len(texts.data) + 1, bool)
    _find_cuts(texts.data, texts.kinds, texts.offsets, _tables(), cuts)
    cuts[texts.offsets] = True
    # Memory that is not used costs nothing.
    starts, ends = np.empty(len(cuts), np.int64), np.empty(len(cuts), np.int64)
    count = _edges(texts.kinds, cuts, starts, ends)
    return Spans(texts, starts[:count], ends[:count], np.searchsorted(starts[:count], texts.offsets))


def contents_of(words: Spans) -> tuple[Array, Array]:
    """For each word, all the kinds of character that it has, and its length in characters."""
    kinds, lengths = np.empty(len(words.starts), np.uint16), np.empty(len(words.starts), np.int64)
    _contents(words.texts.kinds, words.starts, words.ends, kinds, lengths)
    return kinds, lengths


def count_sentences(strings: pa.Array) -> Array:
    """A sentence starts with the text, and with the first word after a full stop or the like that is no punctuation."""
    words = words_of(strings)
    kinds, lengths = contents_of(words)
    is_stop = ((kinds & ENDS_SENTENCE) != 0) & (lengths == 1)
    matters = is_stop | ((kinds & NOT_PUNCTUATION) != 0)
    rows, is_stop = words.rows[matters], is_stop[matters]
    starts = is_stop[:-1] & ~is_stop[1:] & (rows[:-1] == rows[1:])
    return 1 + np.bincount(rows[1:][starts], minlength=len(strings))


def count_distinct(words: Spans, among: pa.Array, enough: int) -> Array:
    """How many of the distinct strings `among` each text has as a word. It stops counting at `enough`."""
    sought, counts, last_seen_in = Texts(among), np.zeros(len(words.texts), np.int64), np.full(len(among), -1)
    spans = words.starts, words.ends, words.offsets
    _count_distinct(words.texts.data, spans, sought.data, sought.offsets, enough, last_seen_in, counts)
    return counts


@kernel
def _edges(kinds: Array, cuts: Array, starts: Array, ends: Array) -> int:
    """It writes at every byte and moves on only at an edge, since the processor could not foresee a branch."""
    begun, ended, was_word = 0, 0, False
    for at in range(len(kinds)):
        is_word, is_cut = not kinds[u(at)] & SPACE, cuts[u(at)]
        starts[u(begun)] = ends[u(ended)] = at
        begun += is_word & (is_cut | (not was_word))
        ended += was_word & (is_cut | (not is_word))
        was_word = is_word
    ends[ended] = len(kinds)
    return begun


@kernel
def _contents(kinds: Array, starts: Array, ends: Array, unions: Array, lengths: Array) -> None:
    for word in range(len(starts)):
        union, length, at = 0, 0, starts[word]
        while at < ends[word]:
            union |= kinds[u(at)]
            length += not kinds[u(at)] & TRAILING
            at += 1
        unions[word], lengths[word] = union, length


@kernel
def _count_distinct(
    data: Array, words: tuple[Array, ...], sought: Array, edges: Array, enough: int, last_seen_in: Array, counts: Array
) -> None:
    starts, ends, offsets = words
    for row in range(len(counts)):
        for word in range(offsets[row], offsets[row + 1]):
            if counts[row] >= enough:
                break
            size = ends[word] - starts[word]
            for each in range(len(last_seen_in)):
                if last_seen_in[each] != row and edges[each + 1] - edges[each] == size:
                    same = 0
                    while same < size and data[starts[word] + same] == sought[edges[each] + same]:
                        same += 1
                    if same == size:
                        last_seen_in[each] = row
                        counts[row] += 1


# The exceptions, as tables that a kernel can search.


class _Tables(NamedTuple):
    exceptions: np.ndarray  # A hash table of keys.
    cuts: np.ndarray  # For each slot, how many characters its first word has. 0 if it is one word.
    units: np.ndarray  # Another such table. A unit is cut off a number.


def _key(word: str) -> int:
    return sum(ord(character) << 7 * place for place, character in enumerate(reversed(word)))


def _hash_table(keys: Iterable[int]) -> np.ndarray:
    """A key is in the first free slot from its remainder on. The last slot stays free, to end a search."""
    table = np.zeros(_SLOTS + 64, np.int64)
    for key in keys:
        slot = key % _SLOTS
        while table[slot]:
            slot += 1
        table[slot] = key
    return table


@cache
def _tables() -> _Tables:
    cuts = dict.fromkeys([f"{each}." for each in (*_ABBREVIATIONS.split(), *ascii_lowercase)] + _KEPT_WHOLE.split(), 0)
    for stems, endings in _CONTRACTIONS.items():
        for stem, ending in product(stems.split(), endings.split()):
            cuts[stem + ending] = cuts[stem.title() + ending] = len(stem)
    for hour, half in product(map(str, range(1, 13)), ("am", "pm", "a.m.", "p.m.")):
        cuts[hour + half] = len(hour)
    by_key = {_key(word): cut for word, cut in cuts.items() if len(word) <= _LONGEST_KEY}
    exceptions = _hash_table(by_key)
    first_lengths = np.array([by_key.get(key, 0) for key in exceptions.tolist()], np.int8)
    return _Tables(exceptions, first_lengths, _hash_table(map(_key, _UNITS.split())))


# The rules. Each function works on the bytes from `start` up to `end`, and reads no others.


@kernel
def _find_cuts(data: Array, kinds: Array, offsets: Array, tables: _Tables, cuts: Array) -> None:
    """Sets `cuts` at each byte that starts a word with no space before it. A run of letters alone is never cut."""
    for row in range(len(offsets) - 1):
        end, limit = offsets[row], offsets[row + 1]
        while end < limit:
            if kinds[u(end)] & (LETTER | SPACE):
                end += 1
                continue
            start = end
            while start > offsets[row] and not kinds[u(start - 1)] & SPACE:
                start -= 1
            while end < limit and not kinds[u(end)] & SPACE:
                end += 1
            _cut(data, kinds, start, end, tables, cuts)


@inlined
def _cut(data: Array, kinds: Array, start: int, end: int, tables: _Tables, cuts: Array) -> None:
    while start < end:
        exception = _find(data, start, end, tables.exceptions)
        if exception >= 0:
            cuts[start + tables.cuts[exception]] = True
            return
        after_prefix = _prefix_end(data, kinds, start, end)
        if after_prefix > start and _find(data, after_prefix, end, tables.exceptions) >= 0:
            before_suffix = end
        else:
            before_suffix = _suffix_start(data, kinds, after_prefix, end, tables.units)
        if after_prefix > start and before_suffix < end and _find(data, start, before_suffix, tables.exceptions) >= 0:
            after_prefix = start
        if after_prefix == start and before_suffix == end:
            break
        start, end = after_prefix, before_suffix
        cuts[start] = cuts[end] = True
    at = start + 1
    is_checked = False
    while at < end:
        after = at if kinds[at] & (LETTER | DIGIT | TRAILING) else _infix_end(data, kinds, at, end)
        if after > at:
            if not is_checked and _is_address(data, kinds, start, end):
                return
            is_checked = cuts[at] = cuts[after] = True
        at = max(after, at + 1)


@inlined
def _find(data: Array, start: int, end: int, keys: Array) -> int:
    """The place of a short ASCII word among `keys`, or -1. A curly apostrophe counts as a straight one."""
    key, length, at = 0, 0, start
    while at < end:
        is_curly = _is_curly_apostrophe(data, at, end)
        if length == _LONGEST_KEY or not (is_curly or 0 < data[at] < 128):
            return -1
        key = key << 7 | (_APOSTROPHE if is_curly else data[at])
        length, at = length + 1, at + (3 if is_curly else 1)
    slot: Any = np.int64(u(key) % u(_SLOTS))
    while keys[slot] and keys[slot] != key:
        slot += 1
    return slot if keys[slot] else -1


@inlined
def _is_curly_apostrophe(data: Array, at: int, end: int) -> bool:
    return at + 3 <= end and (data[at] == 0xE2) & (data[at + 1] == 0x80) & (data[at + 2] == 0x99)


@inlined
def _next(kinds: Array, at: int, end: int) -> int:
    """Where the next character starts."""
    at += 1
    while at < end and kinds[at] & TRAILING:
        at += 1
    return at


@inlined
def _dots_end(data: Array, start: int, end: int) -> int:
    """The end of two or more dots, or else `start`."""
    at = start
    while at < end and data[at] == _DOT:
        at += 1
    return at if at - start >= 2 else start


@inlined
def _prefix_end(data: Array, kinds: Array, start: int, end: int) -> int:
    after = _next(kinds, start, end)
    if kinds[start] & PREFIX or (data[start] == _PLUS and not (after < end and kinds[after] & DIGIT)):
        return after
    return _dots_end(data, start, end)


@inlined
def _suffix_start(data: Array, kinds: Array, start: int, end: int, units: Array) -> int:
    if start == end:
        return end
    last = end - 1
    while last > start and kinds[last] & TRAILING:
        last -= 1
    if kinds[last] & SUFFIX:
        return last
    if last == start:
        return end
    byte, before = data[last], kinds[last - 1]
    if byte == _DOT and data[last - 1] == _DOT:
        while last > start and data[last - 1] == _DOT:
            last -= 1
        return last
    if byte == _DOT:
        ends_word = before & (LOWER | DIGIT | SUFFIX) or data[last - 1] in (_PERCENT, _PLUS, _MINUS)
        return last if ends_word or (last - 2 >= start and before & kinds[last - 2] & UPPER) else end
    if byte in _S and data[last - 1] == _APOSTROPHE:
        return last - 1
    if byte in _S and last - 3 >= start and _is_curly_apostrophe(data, last - 3, end):
        return last - 3
    if before & DIGIT and (kinds[last] & CURRENCY or byte in (_PLUS, _PERCENT)):
        return last
    unit = end
    while unit > max(start + 1, end - _LONGEST_UNIT) and kinds[unit - 1] & LETTER:
        unit -= 1
    return unit if kinds[unit - 1] & DIGIT and _find(data, unit, end, units) >= 0 else end


@inlined
def _infix_end(data: Array, kinds: Array, at: int, end: int) -> int:
    """The end of a mark at `at` that divides a word, or else `at`. The word has a character before it."""
    byte, before, after = data[at], kinds[at - 1], _next(kinds, at, end)
    if kinds[at] & ALONE:
        return after
    if after == end:
        return at
    if byte == _DOT:
        return after if before & (LOWER | QUOTE) and kinds[after] & (UPPER | QUOTE) else _dots_end(data, at, end)
    if before & DIGIT and byte in _BETWEEN_DIGITS and (kinds[after] & DIGIT or data[after] == _MINUS):
        return after
    if byte == _MINUS:
        while after < min(at + 3, end - 1) and data[after] == _MINUS:
            after += 1
    divides = kinds[at] & HYPHEN or byte in _BEFORE_LETTERS or (byte == _COMMA and before & LETTER)
    return after if divides and before & (LETTER | DIGIT) and kinds[after] & LETTER else at


@inlined
def _is_address(data: Array, kinds: Array, start: int, end: int) -> bool:
    """Whether a host's name stands at the start, after :// or after @."""
    for at in range(start, end):
        after_scheme = at - start > 4 and data[at - 3] == _COLON and data[at - 2] == data[at - 1] == _SLASH
        if (at == start or after_scheme or data[at - 1] == _AT) and _is_host(data, kinds, at, end):
            return True
    return False


@inlined
def _is_host(data: Array, kinds: Array, start: int, end: int) -> bool:
    """Names with dots between them, the last in lower case. A port and a path may follow."""
    at, name, is_lower = start, start, True
    while at < end and (kinds[at] & (LETTER | DIGIT) or data[at] in (_DOT, _MINUS, _UNDERSCORE) or data[at] >= 128):
        if data[at] != _DOT:
            is_lower = is_lower and kinds[at] & LOWER != 0
        elif at == name:
            return False
        else:
            name, is_lower = at + 1, True
        at += 1
    if name == start or at - name < 2 or not is_lower:
        return False
    if at + 1 < end and data[at] == _COLON and kinds[at + 1] & DIGIT:
        at += 1
        while at < end and kinds[at] & DIGIT:
            at += 1
    return at == end or data[at] in _STARTS_PATH
