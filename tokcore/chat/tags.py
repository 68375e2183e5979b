"""Lists of words with a tag for each. The steps see the words as one text, and the tokenizer gets them one by one."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cached_property, lru_cache, partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.chat.conversation import PART_LOST, Refused, quoted
from tokcore.chat.exchanges import arrow_values, sifted, with_columns
from tokcore.core.blocks import Block
from tokcore.core.columns import CHAT, NO_LOSS, TAGS, TEXT, WORD_TAGS, WORDS
from tokcore.core.counts import Counts
from tokcore.core.ragged import Ragged
from tokcore.encoders.encoder import Framed, FramedEncoder
from tokcore.encoders.engine import UnencodableText
from tokcore.sources.values import Classes, convert, values_of_any
from tokcore.steps.step import Apply, Step

_Tagged = tuple[list[str], list[int]]  # A record's words, and their tags.
_WORDS, _TAGS = pa.list_(pa.string()), pa.list_(pa.int32())
_MOST_TAGS_REMEMBERED = 4096


class JoinWords(Step):
    """Runs before a job's own steps."""

    use = name = "tags"

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def set_up(self, files: Mapping[str, str]) -> Apply:
        classes = Classes(self._names) if self._names else None
        return partial(_with_texts, lru_cache(_MOST_TAGS_REMEMBERED)(partial(_id_of, classes)))


def _with_texts(id_of: Callable[[Any], int], block: Block) -> Block:
    def read(words: Any, tags: Any) -> _Tagged:
        words, tags = _listed(words, "words", {str}), _listed(tags, "tags", {str, int, float, bool})
        if len(words) != len(tags):
            detail = f"it has {len(words):,} words and {len(tags):,} tags. Give each word one tag."
            raise Refused("unequal_lengths", detail)
        return words, list(map(id_of, tags))

    block, rows = sifted(block, read, values_of_any(block.records[CHAT]), values_of_any(block.records[WORD_TAGS]))
    words, tags = _as_columns(rows)
    return with_columns(block, {WORD_TAGS: tags, WORDS: words, TEXT: pc.binary_join(words, " ")})


def _as_columns(rows: list[_Tagged]) -> tuple[pa.Array, pa.Array]:
    return arrow_values([words for words, _ in rows], _WORDS), pa.array([tags for _, tags in rows], _TAGS)


def _id_of(classes: Classes | None, tag: Any) -> int:
    if classes and (found := classes.id_of(tag)) is not None:
        return found
    try:
        number = convert(tag, "int")
    except ValueError:
        number = -1
    if number == NO_LOSS or (not classes and 0 <= number < 2**31):
        return number
    if classes:
        raise Refused("unknown_label", f"the tag {quoted(tag)} is not among --label-names. Add it there.")
    cure = "List the tags in the order of their ids, as in --label-names O,B-PER,I-PER."
    raise Refused("unknown_label", f"the tag {quoted(tag)} is no number from 0. {cure}")


def _listed(value: Any, what: str, types: set[type]) -> list[Any]:
    """A CSV cell holds a list as JSON, or its items with spaces between them."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.lstrip().startswith(('["', "[]")) or what == "tags" else value
        except (ValueError, RecursionError):
            value = None if value.lstrip().startswith("[") else value
    if isinstance(value, int):
        value = [value]
    elif isinstance(value, str) and not value.lstrip().startswith("['"):
        value = value.split()
    if not isinstance(value, list) or not types.issuperset(map(type, value)):
        example = '["Ada", "sings"]' if what == "words" else '[1, 0] or ["B-PER", "O"]'
        raise Refused("wrong_type", f"the {what} are no list such as {example}. In a CSV cell, write it as JSON.")
    return value


def tagged_words(records: pa.RecordBatch) -> tuple[pa.Array, pa.Array]:
    """Each record's words and tags, with what the steps have made of them."""
    words, tags = records[WORDS], records[WORD_TAGS]
    is_changed = pc.not_equal(pc.binary_join(words, " "), records[TEXT])
    if not is_changed.true_count:
        return words, tags
    rows = list(zip(words.to_pylist(), tags.to_pylist(), strict=True))
    for row in np.flatnonzero(is_changed).tolist():
        rows[row] = _rewritten(*rows[row], records[TEXT][row].as_py())
    return _as_columns(rows)


def _rewritten(words: list[str], tags: list[int], text: str) -> _Tagged:
    """A word keeps its tag if it is still there, or was replaced one for one. Any other new word has no loss."""
    old = [(number, piece.casefold()) for number, word in enumerate(words) for piece in word.split()]
    new = text.split()
    owners = list(range(-len(new), 0))  # The number of the word that each new piece belongs to, if it is not below 0.
    matcher = SequenceMatcher(None, [piece for _, piece in old], [piece.casefold() for piece in new])
    for _, start, stop, new_start, new_stop in matcher.get_opcodes():
        if stop - start == new_stop - new_start:
            owners[new_start:new_stop] = [number for number, _ in old[start:stop]]
    groups = groupby(zip(owners, new, strict=True), itemgetter(0))
    found = [(owner, " ".join(piece for _, piece in pieces)) for owner, pieces in groups]
    return [word for _, word in found], [tags[owner] if owner >= 0 else NO_LOSS for owner, _ in found]


class TagEncoder:
    """Gives the ids of transformers' `is_split_into_words`, with each tag on its word's first token."""

    def __init__(self, encoder: FramedEncoder, may_lose_words: bool) -> None:
        self._encoder, self._may_lose_words = encoder, may_lose_words

    def frame(self, block: Block) -> tuple[Block, Framed]:
        words, tags = tagged_words(block.records)
        by_word, tags = self._encoder.engine.encode_in_slices(self._spaced(words.flatten())), Ragged.from_arrow(tags)
        has_tokens = by_word.lengths > 0
        is_lost = ~has_tokens & (tags.values != NO_LOSS)
        if is_lost.any() and not self._may_lose_words:
            return self.frame(sifted(block, _require_tokens, np.split(is_lost, tags.offsets[1:-1]))[0])
        labels, offsets = np.full(len(by_word.values), NO_LOSS, np.int32), by_word.offsets[tags.offsets]
        labels[by_word.offsets[:-1][has_tokens]] = tags.values[has_tokens]
        block = replace(block, counts=block.counts + Counts(left_out={"words": int(is_lost.sum())}))
        return block, self._encoder.framing.single(Ragged(by_word.values, offsets), {TAGS: Ragged(labels, offsets)})

    def _spaced(self, words: pa.Array) -> pa.Array:
        if not self._runs_words_together:
            return words
        has_space = pc.or_(pc.starts_with(words, " "), pc.equal(words, ""))
        return pc.if_else(has_space, words, pc.binary_join_element_wise("", words, " "))

    @cached_property
    def _runs_words_together(self) -> bool:
        """Byte-level BPE keeps a space as a part of the next word, so each word must get one, as in running text."""
        engine = self._encoder.engine
        try:
            return engine.width == 1 and "ab" in engine.decode(engine.encode_bare(pa.array(["a", "b"])).values.tolist())
        except UnencodableText:
            return False


def _require_tokens(is_lost: np.ndarray) -> None:
    if is_lost.any():
        cure = "Remove it, or train without such words by --allow-loss words."
        raise Refused(PART_LOST, f"word {is_lost.argmax() + 1} gives no token, so its tag would be lost. {cure}")
