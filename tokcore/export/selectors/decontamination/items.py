"""Reads the benchmarks' items, and works out what in a document would show that it holds one."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokcore.core.errors import InputError, plural
from tokcore.core.ragged import Ragged, slices_of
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
    Owners,
    Variety,
    are_mostly,
    paired,
    run_starts,
    shared_strings,
    shared_words,
    without_templates,
)
from tokcore.export.sources import Shape, SourceDataset
from tokcore.export.words import Lexicon, distinct, engine_of, hashes_of_rows, runs_in
from tokcore.sources.files import find_files
from tokcore.sources.strings import strings_in

_SLICE_BYTES = 1 << 20
_FEWEST_IN_A_PART = 3
# Some files are one record. Any longer string may be a question there, and only the nearest strings belong to it.
_MOST_IN_ONE_ITEM, _FEWEST_AMONG_MANY, _NEIGHBOURS = 64, 5, 12
_MOST_COMPANIONS, _MOST_COMPANION_WORDS = 64, 32
_LINKS = re.compile(r"(?:https?://\S+(?:\s+|$))+")
_ENDS_IN_A_QUESTION = re.compile(r"[?？؟][\"'”’)]?$")
_UP_TO_A_QUESTION = re.compile(r".*(?:[?؟][\"'”’)]?(?=\s)|？)", re.DOTALL)
_BETWEEN_ANSWERS = re.compile(r"""[;；|\n?？؟]|['"], ?['"]""")
_LONG_WORD = re.compile(r"\b[^\W\d_\u0e00-\U0010ffff]{4,}\b")  # Of an alphabet. Shorter ones say little of a topic.
_LABEL = re.compile(r"\W*[A-Za-z]\W*")

WordsOf = Callable[[Sequence[str]], Ragged]


class _Benchmarks(NamedTuple):
    names: list[str]  # Of the items.
    items: list[tuple[int, ...]]  # The numbers of each one's strings.
    strings: list[str]  # Distinct.
    owners: Owners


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
    is_shared = shared_strings(list(set(read.items)), read.owners, words.lengths < size, asks[: len(words)])
    phrases = list(_phrases(read, parts_by_string, texts.lengths.tolist(), is_shared.tolist(), asks.tolist()))

    variety, starts = Variety(texts, words_of), run_starts(words, size)[1]
    is_boilerplate = shared_words(words, read.owners, fewest) | np.repeat(is_shared, words.lengths)
    starts_a_run = np.zeros(len(words.values), bool)
    starts_a_run[starts] = variety.of_runs(starts, size) & ~are_mostly(is_boilerplate, starts, size)

    numbers, items, _, is_question = np.array(phrases, np.int64).T
    lengths, is_question = texts.lengths[numbers], is_question > 0
    stands_alone = (lengths >= fewest) & variety.of_rows()[numbers]
    is_short = is_question & ~stands_alone
    # Beside other strings, one word is more often an id or a class than a question.
    can_be_message = (lengths > 1) | (np.array(list(map(len, read.items)))[items] == 1)
    roles, owners = np.zeros(len(texts), np.int64), np.append(read.owners.items, np.full(len(parts), len(read.items)))
    own_roles = np.where(is_question | (lengths >= size), SURE, IF_RARE) * stands_alone
    own_roles |= (WITH_COMPANIONS | IS_MESSAGE * can_be_message | ASKS * asks[numbers]) * is_short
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
    return _Benchmarks(names, items, list(numbers), Owners(np.array(firsts, np.int64), np.array(peers, np.int64)))


def _words_of(engine: Engine, lexicon: Lexicon, strings: Sequence[str]) -> Ragged:
    """By way of the tokenizer, so that an item loses what the documents lost, such as unknown characters."""
    slices = slices_of(pa.array(strings, pa.large_string()), _SLICE_BYTES)
    # A copy, so that the room that was kept for more words is given back.
    found = (lexicon.words_of(engine.encode_bare(each)).hashes for each in slices)
    return Ragged.stacked([Ragged(each.values.copy(), each.offsets) for each in found])


def _parts_of(read: _Benchmarks) -> tuple[list[str], dict[int, list[int]]]:
    """A page has a question without the benchmark's template, and without the choices or the answer that follow it.

    Gives those parts, and their numbers by string. They are numbered on from the strings.
    """
    parts, by_string = list[str](), defaultdict[int, list[int]](list)
    for number, own in enumerate(without_templates(read.strings, read.owners)):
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
    read: _Benchmarks, questions: Sequence[_Phrase], texts: Ragged, words_of: WordsOf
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
    own = hashes.spans(hashes.offsets[rows], hashes.offsets[rows + 1])
    return paired(np.repeat(questions, own.lengths), own.values)
