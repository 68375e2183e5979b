"""Reads the benchmarks' items, and works out what in a document would show that it holds one.

Words that many items share are no evidence, and neither are runs with next to no variety, such as "1 2 3 4".
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.errors import InputError, plural
from tokcore.core.ragged import Ragged, offsets_of, places_in_rows, slices_of
from tokcore.encoders.engine import Engine
from tokcore.export.options import ExportOptions
from tokcore.export.selectors.decontamination.index import (
    ASKS,
    COMPANION_WORDS,
    FEWEST_WORDS,
    IF_RARE,
    IS_MESSAGE,
    SURE,
    WITH_COMPANIONS,
    Items,
    are_mostly,
    covered_by,
    paired,
    run_starts,
)
from tokcore.export.shape import Shape
from tokcore.export.sources import SourceDataset
from tokcore.export.words import Lexicon, distinct, engine_of, hashes_of_rows, runs_in
from tokcore.sources.files import find_files
from tokcore.sources.side_files import strings_in

_SLICE_BYTES = 1 << 20
_FEWEST_IN_A_PART = 3
# Some files are one large record. There, each string of five words may be a question, with its neighbours as answers.
_MOST_IN_ONE_ITEM, _FEWEST_AMONG_MANY, _NEIGHBOURS = 64, 5, 12
_MOST_COMPANIONS, _MOST_COMPANION_WORDS = 64, 32
_LINKS = re.compile(r"(?:https?://\S+(?:\s+|$))+")
_ENDS_IN_A_QUESTION = re.compile(r"[?？؟][\"'”’)]?$")
_UP_TO_A_QUESTION = re.compile(r".*(?:[?؟][\"'”’)]?(?=\s)|？)", re.DOTALL)
_BETWEEN_ANSWERS = re.compile(r"""[;；|\n?？؟]|['"], ?['"]""")
_LONG_WORD = re.compile(r"\b[^\W\d_\u0e00-\U0010ffff]{4,}\b")  # Shorter words say little of a topic.
_LABEL = re.compile(r"\W*[A-Za-z]\W*")

_MANY, _SEVERAL = 10, 3  # Text is shared if over 10 items have it, or a quarter of a file's items and at least 3.
_MANY_ROWS = 50  # A question has a row for each of its answers, and a passage one for each of its questions.
_SENTENCE_END = re.compile(r"(?<=[.?!:]\s)|(?<=[\n。？！：])")
_RECITED = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
seventeen eighteen nineteen twenty january february march april may june july august september october november december
jan feb mar apr jun jul aug sep oct nov dec monday tuesday wednesday thursday friday saturday sunday mon tue wed thu fri
sat sun a b c d e f g h i j k l m n o p q r s t u v w x y z"""
_NUMBERS, _SMALL_STEP = 10_000, 10

_WordsOf = Callable[[Sequence[str]], Ragged]


class _Owners(NamedTuple):
    """Where each distinct string of the benchmarks comes from."""

    items: np.ndarray  # The first item that has it.
    peers: np.ndarray  # The number of items in that item's file.

    def share(self, keys: np.ndarray, strings: np.ndarray) -> np.ndarray:
        """For each key, found in the string beside it: whether many strings or a quarter of a file's items have it."""
        if not len(keys):
            return np.zeros(0, bool)
        order = np.lexsort((strings, keys))
        keys, strings = keys[order], strings[order]
        is_first = np.append(True, keys[1:] != keys[:-1])
        groups = np.cumsum(is_first) - 1
        in_strings, in_items = (
            np.bincount(groups, is_first | (each != np.roll(each, 1))) for each in (strings, self.items[strings])
        )
        is_shared = np.empty(len(keys), bool)
        is_shared[order] = ((in_strings > _MANY) | _are_a_good_part(in_items, self.peers[strings[is_first]]))[groups]
        return is_shared


class _Benchmarks(NamedTuple):
    names: list[str]  # Of the items.
    items: list[tuple[int, ...]]  # The numbers of each one's strings.
    strings: list[str]  # Distinct.
    owners: _Owners


class _Phrase(NamedTuple):
    """A string, or a part of one, that is looked for as a whole."""

    text: int
    item: int
    place: int  # Of the string in the item.
    is_question: bool


def read_items(sources: Sequence[SourceDataset], options: ExportOptions, shape: Shape) -> Items:
    engine, size = engine_of(sources, "--decontaminate"), options.ngram
    lexicon, read, fewest = Lexicon.of(engine), _read(options), min(size, FEWEST_WORDS)
    words_of = partial(_words_of, engine, lexicon)
    words = words_of(read.strings)
    if not len(words.values):
        raise InputError(
            f"None of the {plural(len(read.names), 'item')} in {', '.join(options.decontaminate)} has a word that the "
            "tokenizer knows, so nothing could match. Check the files, and --decontaminate-field."
        )
    parts, parts_by_string = _parts_of(read)
    texts = Ragged.stacked([words, words_of(parts)])
    asks = np.array([bool(_ENDS_IN_A_QUESTION.search(each)) for each in (*read.strings, *parts)])
    is_shared = _shared_strings(list(set(read.items)), read.owners, words.lengths < size, asks[: len(words)])
    phrases = list(_phrases(read, parts_by_string, texts.lengths.tolist(), is_shared.tolist(), asks.tolist()))

    variety, starts = _Variety(texts, words_of), run_starts(words, size)[1]
    is_boilerplate = _shared_words(words, read.owners, fewest) | np.repeat(is_shared, words.lengths)
    starts_a_run = np.zeros(len(words.values), bool)
    starts_a_run[starts] = variety.of_runs(starts, size) & ~are_mostly(is_boilerplate, starts, size)

    numbers, items, _, is_question = np.array(phrases, np.int64).T
    lengths, is_question = texts.lengths[numbers], is_question > 0
    stands_alone = (lengths >= fewest) & variety.of_rows()[numbers]
    is_short = is_question & ~stands_alone
    # Beside other strings, one word is more often an id or a class than a question.
    can_be_message = (lengths > 1) | (np.array(list(map(len, read.items)))[items] == 1)
    roles, owners = np.zeros(len(texts), np.int64), np.append(read.owners.items, np.full(len(parts), len(read.items)))
    if_alone = np.where(is_question | (lengths >= size), SURE, IF_RARE)
    if_short = WITH_COMPANIONS | np.where(can_be_message, IS_MESSAGE, 0) | np.where(asks[numbers], ASKS, 0)
    own_roles = np.select([stands_alone, is_short], [if_alone, if_short], 0)
    np.bitwise_or.at(roles, numbers, own_roles)
    np.minimum.at(owners, numbers, items)

    short = [each for each, wanted in zip(phrases, is_short, strict=True) if wanted]
    wordless = np.setdiff1d(np.arange(len(read.items)), items)
    return Items(
        lexicon,
        read.names,
        size,
        texts.values.tobytes(),
        np.array([owners, texts.lengths, roles]).tobytes(),
        starts_a_run.tobytes(),
        *_companions(read, short, texts, words_of),
        short=len(distinct(items)) - len(distinct(items[is_question & stands_alone])),
        wordless=[read.names[item] for item in wordless],
    )


def _read(options: ExportOptions) -> _Benchmarks:
    names, items, numbers = list[str](), list[tuple[int, ...]](), dict[str, int]()
    firsts, peers = list[int](), list[int]()
    for file in find_files(options.decontaminate).files:
        before = len(items)
        for line, found in strings_in(file, options.decontaminate_field, "--decontaminate-field"):
            # A page that cites the same source as an item does not hold the item.
            strings = [each for each in map(str.strip, found) if not _LINKS.fullmatch(each)]
            items.append(tuple(numbers.setdefault(each, len(numbers)) for each in strings))
            firsts += [len(names)] * (len(numbers) - len(firsts))
            names.append(f"{file.name}, line {line}")
        peers += [len(items) - before] * (len(numbers) - len(peers))
    return _Benchmarks(names, items, list(numbers), _Owners(np.array(firsts, np.int64), np.array(peers, np.int64)))


def _words_of(engine: Engine | None, lexicon: Lexicon, strings: Sequence[str]) -> Ragged:
    """The strings go through the tokenizer, so that they lose what the documents lost, such as unknown characters."""
    slices = slices_of(pa.array(strings, pa.large_string()), _SLICE_BYTES)
    # The hashes are a view of a much larger array, so a copy frees memory.
    found = (
        lexicon.words_of(engine.encode_bare(each) if engine else Ragged.from_bytes(each)).hashes for each in slices
    )
    return Ragged.stacked([Ragged(each.values.copy(), each.offsets) for each in found])


def _parts_of(read: _Benchmarks) -> tuple[list[str], dict[int, list[int]]]:
    """The strings as a page would quote them: without the template, and without the choices or answer that follow.

    Gives those parts, and for each string the numbers of its parts. The numbers go on after the last string's.
    """
    parts, by_string = list[str](), defaultdict[int, list[int]](list)
    for number, own in enumerate(_without_templates(read.strings, read.owners)):
        question = _UP_TO_A_QUESTION.match(own)
        for part in dict.fromkeys([own, question[0] if question else ""]):
            if part and part != read.strings[number]:
                by_string[number].append(len(read.strings) + len(parts))
                parts.append(part)
    return parts, dict(by_string)


def _phrases(
    read: _Benchmarks, parts: dict[int, list[int]], lengths: list[int], is_shared: list[bool], asks: list[bool]
) -> Iterator[_Phrase]:
    """If no string ends in a question mark, an item's first sentence and its longest both count as its question."""
    for item, strings in enumerate(read.items):
        if not (worded := [each for each in strings if lengths[each]]):
            continue
        own = dict.fromkeys([each for each in worded if not is_shared[each]] or [max(worded, key=lengths.__getitem__)])
        longest = max(own, key=lengths.__getitem__)
        first = next((each for each in own if lengths[each] >= _FEWEST_IN_A_PART), longest)
        questions = {each for each in own if asks[each]} or {first, longest}
        if len(strings) > _MOST_IN_ONE_ITEM:
            questions |= {each for each in own if lengths[each] >= _FEWEST_AMONG_MANY}
        for place, string in enumerate(strings):
            if string in own:
                yield _Phrase(string, item, place, string in questions)
                for part in parts.get(string, ()):
                    if lengths[part] >= _FEWEST_IN_A_PART:
                        yield _Phrase(part, item, place, string in questions or asks[part])


def _companions(
    read: _Benchmarks, questions: Sequence[_Phrase], texts: Ragged, words_of: _WordsOf
) -> tuple[bytes, bytes]:
    """Keys that pair these questions with their short answers or a few words of a longer one, and with topics."""
    answers, pairs = dict[str, int](), list[tuple[int, int]]()
    for question in questions:
        near = read.items[question.item][max(question.place - _NEIGHBOURS, 0) : question.place + _NEIGHBOURS + 1]
        for string in near:  # One cell often lists several answers.
            for answer in _BETWEEN_ANSWERS.split(read.strings[string], _MOST_COMPANIONS):
                if not _LABEL.fullmatch(answer):
                    pairs.append((question.text, answers.setdefault(answer.strip(), len(answers))))
    asked, told = np.array(pairs, np.int64).reshape(-1, 2).T
    words = words_of(list(answers))
    is_other = hashes_of_rows(texts)[asked] != hashes_of_rows(words)[told]
    long_words = words_of([" ".join(_LONG_WORD.findall(each)[:_MOST_COMPANION_WORDS]) for each in answers])
    topics = _keys(asked, told, long_words)
    sizes, lengths = np.minimum(words.lengths, COMPANION_WORDS), np.minimum(words.lengths, _MOST_COMPANION_WORDS)
    runs = (runs_in(words.head(lengths * (sizes == size)), size) for size in range(1, COMPANION_WORDS + 1))
    keys = np.concatenate([_keys(asked[is_other], told[is_other], each) for each in runs])
    return distinct(keys).tobytes(), distinct(topics).tobytes()


def _keys(questions: np.ndarray, rows: np.ndarray, hashes: Ragged) -> np.ndarray:
    own = hashes.take(rows)
    return paired(np.repeat(questions, own.lengths), own.values)


# What is no evidence.


def _are_a_good_part(items: np.ndarray, peers: np.ndarray) -> np.ndarray:
    return (items >= _SEVERAL) & (4 * items >= peers)


def _shared_strings(
    items: Sequence[Sequence[int]], owners: _Owners, is_short: np.ndarray, asks: np.ndarray
) -> np.ndarray:
    """Marks such strings as an instruction, a category or "None of the above". Each item lists its strings' numbers."""
    times, in_items = (
        np.bincount(np.fromiter(chain.from_iterable(each), np.int64), minlength=len(asks))
        for each in (items, map(set, items))
    )
    return (times > _MANY_ROWS) | (is_short & (in_items > _MANY)) | (~asks & _are_a_good_part(in_items, owners.peers))


def _without_templates(strings: Sequence[str], owners: _Owners) -> Iterator[str]:
    """Each string without the shared sentences at its ends, such as an instruction, worked examples and "Answer:"."""
    sentences = [_SENTENCE_END.split(each) for each in strings]
    counts = np.array(list(map(len, sentences)))
    flat = pa.array((each.strip() for each in chain.from_iterable(sentences)), pa.large_string())
    is_own = ~owners.share(flat.dictionary_encode().indices.to_numpy(), np.repeat(np.arange(len(counts)), counts))
    is_own &= Ragged.from_bytes(flat).lengths > 0
    for parts, start in zip(sentences, offsets_of(counts), strict=False):
        own = np.flatnonzero(is_own[start : start + len(parts)])
        yield "".join(parts[own[0] : own[-1] + 1]).strip() if len(own) else ""


def _shared_words(words: Ragged, owners: _Owners, size: int) -> np.ndarray:
    """For each word, whether it is in a run that many items share."""
    rows, starts = run_starts(words, size)
    return covered_by(starts[owners.share(runs_in(words, size).values, rows)], size, len(words.values))


class _Variety:
    """A word adds to a run's variety if it is new there, and is not one of those that people count or recite."""

    _LONGEST = 13  # A longer run needs no more such words than one of this size.

    def __init__(self, words: Ragged, words_of: _WordsOf) -> None:
        self._words, order = words, np.argsort(words.values, kind="stable")
        is_again = words.values[order[1:]] == words.values[order[:-1]]
        self._new_for = np.full(len(order), len(order) + 1)  # How far back its last occurrence is.
        self._new_for[order[1:][is_again]] = np.diff(order)[is_again]
        self._new_for[_are_recited(words.values, words_of)] = 0

    def of_runs(self, starts: np.ndarray, size: int) -> np.ndarray:
        new = sum((self._new_for[starts + place] > place for place in range(size)), np.zeros_like(starts))
        return 3 * new > min(size, self._LONGEST)

    def of_rows(self) -> np.ndarray:
        lengths = self._words.lengths
        return 3 * self._words.sums(self._new_for > places_in_rows(lengths)) > np.minimum(lengths, self._LONGEST)


def _are_recited(words: np.ndarray, words_of: _WordsOf) -> np.ndarray:
    """Digits, letters, days and months, and numbers that follow from those before them."""
    known = words_of([*map(str, range(_NUMBERS)), *_RECITED.split()])
    values = np.append(np.arange(_NUMBERS), np.zeros(len(known) - _NUMBERS))[known.lengths == 1]
    hashes = known.values[known.offsets[:-1][known.lengths == 1]]
    places = pc.index_in(words, pa.array(hashes)).fill_null(-1).to_numpy()
    number = np.append(values, np.nan)[places]
    last, earlier = np.roll(number, 1), np.roll(number, 2)
    follows = (abs(number - last) <= _SMALL_STEP) | (number - last == last - earlier) | (number == 2 * last)
    return (number < 10) | follows | (number == last + earlier)
