"""WordPiece, after BERT's pre-tokenizer: each word is taken apart by the longest match, again and again."""

import numpy as np
from numpy import ndarray

from tokcore.core.jit import kernel
from tokcore.core.ragged import Ragged
from tokcore.core.utf8 import character_at
from tokcore.encoders.hf_json import BERT_SPLIT
from tokcore.encoders.hf_reference import WordCounter
from tokcore.encoders.kernels import Plan
from tokcore.encoders.kernels.chunks import LIKE_BERT, cut_chunks
from tokcore.encoders.kernels.pretokenizers import ALONE, BLANK, LETTER, cut_by_kinds, cut_with, rule_table
from tokcore.encoders.kernels.rows import CharacterTable, WordBounds, encode_with, from_strings
from tokcore.encoders.kernels.trie import NOTHING, ROOT, build_trie, child, longest_match


def _starts_word(previous: int, kind: int, following: int) -> bool:
    """One blank stays with the word after it. The kernel skips it."""
    if previous == BLANK:
        return kind == BLANK and following != BLANK
    return not previous == kind == LETTER


class WordPiece:
    def __init__(self, plan: Plan) -> None:
        model, vocab = plan.model, plan.model["vocab"]
        self._trie = build_trie(from_strings(list(vocab)), np.fromiter(vocab.values(), np.int32))
        self._prefix = from_strings([model["continuing_subword_prefix"]]).values
        self._unknown, self._longest = vocab[model["unk_token"]], model["max_input_chars_per_word"]
        counter = WordCounter(BERT_SPLIT, "a{}a")
        by_count = np.array([0, LETTER, BLANK, ALONE])
        self._table = CharacterTable(lambda characters: by_count[counter.count(characters)])
        self._rule = rule_table(_starts_word)

    def cut(self, texts: Ragged) -> WordBounds:
        return cut_chunks(texts, self._table, LIKE_BERT)

    def encode(self, chunks: Ragged) -> Ragged:
        words = cut_with(chunks, self._table, cut_by_kinds, self._table.kinds, self._rule, False)
        settings = self._table.kinds, self._trie, self._prefix, self._unknown, self._longest
        return words.joined(encode_with(words.to_ragged(), _encode, *settings))


@kernel
def _encode(
    text: ndarray,
    offsets: ndarray,
    kinds: ndarray,
    trie: ndarray,
    prefix: ndarray,
    unknown: int,
    longest: int,
    ids: ndarray,
    places: ndarray,
) -> None:
    root = inside = np.int64(ROOT)  # `inside` is the node of "##", below which are the pieces that go on with a word.
    for at in range(len(prefix)):
        inside, _ = child(trie, inside, prefix[at])
    count = 0
    for word in range(len(offsets) - 1):
        at = start = offsets[word]
        stop, characters = offsets[word + 1], 0
        while at < stop:
            code, size = character_at(text, at)
            at += size
            if kinds[code] == BLANK:
                start = at
            else:
                characters += 1
        node = root
        while start < stop:
            piece, start = longest_match(trie, node, text, start, stop)
            if piece == NOTHING or characters > longest:
                count, piece, start = places[word], unknown, stop
            ids[count] = piece
            count, node = count + 1, inside
        places[word + 1] = count
