"""A block's texts as one run of bytes, and their lines and words as spans of it.

Each byte is marked with the kind of character that it belongs to. The table of kinds comes with tokcore, because
Python's and Arrow's change with their versions, and verdicts must not.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import resources

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.jit import kernel, u
from tokcore.core.ragged import Ragged, cut_bytes, marks_before, offsets_of
from tokcore.core.words import LINE_ENDS, SPACES

# The kinds of character, as bits.
SPACE = 1 << 0  # As str.isspace has it.
_LINE_END = 1 << 1  # As str.splitlines has it.
TRAILING = 1 << 2  # A byte of UTF-8 that is not its character's first.
LETTER = 1 << 3
LOWER = 1 << 4  # A letter that has no case is both LOWER and UPPER.
UPPER = 1 << 5
DIGIT = 1 << 6  # 0 to 9.
ENDS_SENTENCE = 1 << 7
NOT_PUNCTUATION = 1 << 8  # By Unicode's categories.
NOT_A_MARK = 1 << 9  # By the shorter list with which Gopher's rules tell real words.
PREFIX = 1 << 10  # It is cut off the start of a word, as a word of its own.
SUFFIX = 1 << 11  # It is cut off the end.
ALONE = 1 << 12  # It is cut out wherever it stands.
QUOTE = 1 << 13
HYPHEN = 1 << 14
CURRENCY = 1 << 15

# Unicode's Sentence_Terminal and three Khmer signs, which is the set that FineWeb was made with.
_SENTENCE_ENDS = """
    21 2E 3F 589 61D-61F 6D4 700-702 7F9 837 839 83D-83E 964-965 104A-104B 1362 1367-1368 166E 1735-1736 17D4-17D6
    17D9-17DA 1803 1809 1944-1945 1AA8-1AAB 1B5A-1B5B 1B5E-1B5F 1B7D-1B7E 1C3B-1C3C 1C7E-1C7F 203C-203D 2047-2049 2E2E
    2E3C 2E53-2E54 3002 A4FF A60E-A60F A6F3 A6F7 A876-A877 A8CE-A8CF A92F A9C8-A9C9 AA5D-AA5F AAF0-AAF1 ABEB FE52
    FE56-FE57 FF01 FF0E FF1F FF61 10A56-10A57 10F55-10F59 10F86-10F89 11047-11048 110BE-110C1 11141-11143 111C5-111C6
    111CD 111DE-111DF 11238-11239 1123B-1123C 112A9 1144B-1144C 115C2-115C3 115C9-115D7 11641-11642 1173C-1173E 11944
    11946 11A42-11A43 11A9B-11A9C 11C41-11C42 11EF7-11EF8 11F43-11F44 16A6E-16A6F 16AF5 16B37-16B38 16B44 16E98 1BC9F
    1DA88"""
_MARKS = """
    0-8 B-1F 21-2F 3A-40 5B-60 7B-9F AB B4 BB 2013-2014 2019 201C-201E 2026 2236 2501 25BA 3001 3008-300D 3010-3011
    FF05 FF08-FF09 FF0C FF11 FF1A-FF1B FF5E"""
_QUOTES = "'\"`´‘’‚“”„«»,「」『』（）〔〕【】《》\u3008\u3009\u2329\u232a⟦⟧"
_AT_EITHER_END = _QUOTES + "()[]{}<>:;!?¡¿_#*&·–—。？！，、；：～।،؛؟۔٪"
_CURRENCIES = "$£¥฿﷼" + "".join(map(chr, range(0x20A0, 0x20C0)))


class Texts:
    """Text i is `data[offsets[i]:offsets[i + 1]]`, and `kinds` has an entry for each byte."""

    def __init__(self, strings: pa.Array) -> None:
        text = Ragged.from_bytes(strings)
        self.data, self.offsets = text.values, text.offsets
        self._wide_starts = np.flatnonzero(self.data >= 0xC0)  # Where the characters of several bytes are.
        self.kinds = kinds_of(self.data, self._wide_starts)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def characters_before(self, positions: np.ndarray) -> np.ndarray:
        return positions - self._trailing_bytes[np.searchsorted(self._wide_starts, positions)]

    @cached_property
    def _trailing_bytes(self) -> np.ndarray:
        first = self.data[self._wide_starts]
        return offsets_of(1 + (first >= 0xE0) + (first >= 0xF0))

    @cached_property
    def newlines(self) -> np.ndarray:
        return np.flatnonzero(self.data == ord("\n"))

    def count(self, part: str) -> np.ndarray:
        """As `str.count` does. Where the first byte is rare, this is several times quicker than Arrow's."""
        sought, counts = np.frombuffer(part.encode(), np.uint8), np.zeros(len(self), np.int64)
        _count(self.data, self.offsets, sought, np.flatnonzero(self.data == sought[0]), counts)
        return counts

    @property
    def whole(self) -> "Spans":
        """Not cached: that would be a reference cycle, which keeps the block in memory."""
        return Spans(self, self.offsets[:-1], self.offsets[1:], np.arange(len(self) + 1))


@dataclass(frozen=True)
class Spans:
    """Parts of texts, in order. Those of text i are the spans from `offsets[i]` up to `offsets[i + 1]`."""

    texts: Texts
    starts: np.ndarray
    ends: np.ndarray
    offsets: np.ndarray

    @property
    def counts(self) -> np.ndarray:
        """For each text."""
        return np.diff(self.offsets)

    @property
    def rows(self) -> np.ndarray:
        """The text of each span."""
        return np.repeat(np.arange(len(self.texts)), self.counts)

    @cached_property
    def lengths(self) -> np.ndarray:
        """In characters."""
        return self.texts.characters_before(self.ends) - self.texts.characters_before(self.starts)

    @property
    def strings(self) -> pa.Array:
        return cut_bytes(self.texts.data, self.starts, self.ends).view(pa.large_string())

    def sums(self, values: np.ndarray | pa.Array) -> np.ndarray:
        """For each text, the sum of its spans' values."""
        values = np.asarray(values)
        return np.diff(marks_before(values, self.offsets) if values.dtype == bool else offsets_of(values)[self.offsets])

    def start_with(self, *parts: str) -> np.ndarray:
        return np.any([self._have(part.encode(), self.starts) for part in parts], axis=0)

    def end_with(self, *parts: str) -> np.ndarray:
        return np.any([self._have(part.encode(), self.ends - len(part.encode())) for part in parts], axis=0)

    def _have(self, part: bytes, at: np.ndarray) -> np.ndarray:
        found = np.zeros(len(at), bool)
        suspects = np.flatnonzero(self.ends - self.starts >= len(part))
        for place, byte in enumerate(part):
            suspects = suspects[self.texts.data[at[suspects] + place] == byte]
        found[suspects] = True
        return found

    def count_unspaced(self, enough: np.ndarray | int) -> np.ndarray:
        """`len(span.split())` of each span, or `enough` if that is less."""
        counts = np.full(len(self.starts), enough, np.int64)
        _count_unspaced(self.texts.kinds, self.starts, self.ends, counts)
        return counts

    def where(self, wanted: np.ndarray) -> "Spans":
        return Spans(self.texts, self.starts[wanted], self.ends[wanted], marks_before(wanted, self.offsets))

    def stripped(self) -> "Spans":
        starts, ends = self.starts.copy(), self.ends.copy()
        _strip(self.texts.kinds, starts, ends)
        return replace(self, starts=starts, ends=ends)


def share(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """A share of nothing is NaN, which is neither above nor below any limit."""
    return parts / np.where(wholes == 0, np.nan, wholes)


@kernel
def _count_unspaced(kinds: np.ndarray, starts: np.ndarray, ends: np.ndarray, counts: np.ndarray) -> None:
    for span in range(len(starts)):
        at, count, was_space = starts[span], 0, True
        while at < ends[span] and count < counts[span]:
            is_space = kinds[u(at)] & SPACE != 0
            at, count, was_space = at + 1, count + (was_space & (not is_space)), is_space
        counts[span] = count


@kernel
def _strip(kinds: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
    for span in range(len(starts)):
        while starts[span] < ends[span] and kinds[starts[span]] & SPACE:
            starts[span] += 1
        while starts[span] < ends[span] and kinds[ends[span] - 1] & SPACE:
            ends[span] -= 1


@kernel
def _count(
    data: np.ndarray, offsets: np.ndarray, sought: np.ndarray, candidates: np.ndarray, counts: np.ndarray
) -> None:
    row, free_from = 0, 0
    for start in candidates:
        while offsets[row + 1] <= start:
            row += 1
        same = 0
        while same < len(sought) and start + same < offsets[row + 1] and data[start + same] == sought[same]:
            same += 1
        if same == len(sought) and start >= free_from:
            counts[row] += 1
            free_from = start + same


# Lines and paragraphs, and those that repeat.


def split_lines(texts: Texts) -> Spans:
    """As `str.splitlines` does."""
    at = np.flatnonzero(texts.data.view(np.int8) < ord(" "))  # Control characters, and all that is not ASCII.
    at = at[texts.kinds[at] & _LINE_END != 0]
    byte = texts.data[at]
    belongs = ((texts.kinds[at[1:]] & TRAILING) != 0) | ((byte[:-1] == ord("\r")) & (byte[1:] == ord("\n")))
    lines = _between(texts.whole, *_runs(texts, at, belongs))
    wanted, last = np.ones(len(lines.starts), bool), lines.offsets[1:] - 1
    wanted[last] = lines.starts[last] < lines.ends[last]
    return lines.where(wanted)


def split_at_newlines(whole: Spans, at_least: int) -> Spans:
    """As `re.split` does at runs of so many newlines. `whole` has one span a text."""
    texts = whole.texts
    starts, ends = _runs(texts, texts.newlines, True)
    rows = np.repeat(np.arange(len(texts)), np.diff(np.searchsorted(starts, texts.offsets)))
    wanted = (ends - starts >= at_least) & (starts >= whole.starts[rows]) & (ends <= whole.ends[rows])
    return _between(whole, starts[wanted], ends[wanted])


def are_repeats(spans: Spans) -> np.ndarray:
    """Whether an earlier span of the same text is equal to each."""
    sizes = spans.ends - spans.starts
    looks, filled = (spans.rows << 32 | sizes) << 8, sizes > 0
    looks[filled] |= spans.texts.data[(spans.starts + sizes // 2)[filled]]
    # Most spans differ from the others of their text in size or in their middle byte, and need no closer look.
    repeats = _are_shared(looks)
    suspects = spans.where(repeats)
    codes = pc.dictionary_encode(suspects.strings).indices.to_numpy()
    firsts = np.unique(suspects.rows * len(codes) + codes, return_index=True)[1]
    repeats[np.flatnonzero(repeats)[firsts]] = False
    return repeats


def _are_shared(numbers: np.ndarray) -> np.ndarray:
    _, places, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    return counts[places] > 1


def _runs(texts: Texts, at: np.ndarray, belongs: np.ndarray | bool) -> tuple[np.ndarray, np.ndarray]:
    """Joins each byte to the one before it, if they are neighbours in one text and it `belongs` to that one."""
    is_edge = np.ones(len(at) + 1, bool)
    is_edge[1:-1] = ~(belongs & (np.diff(at) == 1))
    is_edge[np.searchsorted(at, texts.offsets)] = True
    return at[is_edge[:-1]], at[is_edge[1:]] + 1


def _between(whole: Spans, gap_starts: np.ndarray, gap_ends: np.ndarray) -> Spans:
    gaps_before = np.searchsorted(gap_starts, whole.texts.offsets)
    starts = np.insert(gap_ends, gaps_before[:-1], whole.starts)
    ends = np.insert(gap_starts, gaps_before[1:], whole.ends)
    return Spans(whole.texts, starts, ends, offsets_of(np.diff(gaps_before) + 1))


# The kinds of character.


def kinds_of(data: np.ndarray, wide_starts: np.ndarray) -> np.ndarray:
    """Every byte of a character has that character's kind, so a kernel can look to either side without decoding."""
    kinds = np.empty(len(data), np.uint16)
    _look_up(data, wide_starts, _kind_by_code(), kinds)
    return kinds


@cache
def decimal_digits() -> str:
    """Those of every script."""
    return "".join(map(chr, np.flatnonzero(_categories({"d": 1}, 0))))


@cache
def _kind_by_code() -> np.ndarray:
    letter, symbol = LETTER | NOT_PUNCTUATION, PREFIX | SUFFIX | ALONE
    meanings = {"U": letter | UPPER, "l": letter | LOWER, "o": letter | UPPER | LOWER, "s": symbol | NOT_PUNCTUATION}
    kinds = _categories(meanings | {"p": 0}, NOT_PUNCTUATION) | NOT_A_MARK
    for characters, kind in (
        (SPACES, SPACE),
        (LINE_ENDS, _LINE_END),
        ("0123456789", DIGIT),
        (_in_ranges(_SENTENCE_ENDS), ENDS_SENTENCE),
        (_QUOTES, QUOTE),
        (_AT_EITHER_END, PREFIX | SUFFIX),
        ("§%=", PREFIX),
        (_CURRENCIES, PREFIX | CURRENCY),
        ("…", symbol),
        ("-–—~", HYPHEN),
    ):
        kinds[list(map(ord, characters))] |= kind
    kinds[list(map(ord, _in_ranges(_MARKS + _SENTENCE_ENDS)))] &= ~np.uint16(NOT_A_MARK)
    return kinds


def _categories(meanings: dict[str, int], otherwise: int) -> np.ndarray:
    """A number for each code point, by its letter in the table."""
    lines = resources.files(__package__).joinpath("unicode-14.txt").read_text("ascii").splitlines()
    runs = [run for line in lines if not line.startswith("#") for run in line.split()]
    values = np.array([meanings.get(run[0], otherwise) for run in runs], np.uint16)
    return np.repeat(values, [int(run[1:]) for run in runs])


def _in_ranges(ranges: str) -> str:
    ends = ([int(end, 16) for end in each.split("-")] for each in ranges.split())
    return "".join(chr(code) for each in ends for code in range(each[0], each[-1] + 1))


@kernel
def _look_up(data: np.ndarray, wide_starts: np.ndarray, kind_by_code: np.ndarray, kinds: np.ndarray) -> None:
    for at in range(len(data)):
        kinds[u(at)] = kind_by_code[data[u(at)]]  # Right for ASCII. The next loop puts the others right.
    for start in wide_starts:
        size = 2 if data[start] < 0xE0 else 3 if data[start] < 0xF0 else 4
        end = min(start + size, len(data))
        code = data[start] & (0x7F >> size)
        for at in range(start + 1, end):
            code = code << 6 | data[at] & 0x3F
        kinds[start] = kind_by_code[min(code, len(kind_by_code) - 1)]
        for at in range(start + 1, end):
            kinds[at] = kinds[start] | TRAILING
