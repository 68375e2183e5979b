"""Byte-pair encoding, over bytes as in GPT-2 and over characters as in SentencePiece."""

import sys

import numpy as np
from numpy import ndarray

from tokcore.core.jit import kernel, u
from tokcore.core.ragged import Ragged, offsets_of
from tokcore.core.utf8 import character_at
from tokcore.encoders.hf_json import BYTE_LETTERS, DIGITS, GPT2, METASPACE, O200K, TEKKEN
from tokcore.encoders.hf_reference import JoinProbe, WordCounter
from tokcore.encoders.kernels import MOST_DIGITS, Plan, require
from tokcore.encoders.kernels.chunks import LIKE_CL100K, LIKE_GPT2, LIKE_O200K, NO_CUTS, cut_chunks
from tokcore.encoders.kernels.merging import Merges
from tokcore.encoders.kernels.pretokenizers import (
    ALONE,
    BLANK,
    LETTER,
    LOWER,
    MARK,
    NEWLINE,
    NUMBER,
    SPACE,
    SYMBOL,
    UPPER,
    cut_by_kinds,
    cut_by_pairs,
    cut_like_cl100k,
    cut_like_o200k,
    cut_with,
    rule_table,
)
from tokcore.encoders.kernels.rows import CharacterTable, WordBounds, encode_with, from_strings
from tokcore.encoders.kernels.trie import NOTHING, ROOT, build_trie, longest_match

_UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]


def _starts_gpt2_word(previous: int, kind: int, following: int) -> bool:
    r"""` ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`, where a character that is ALONE ends the text."""
    if ALONE in (previous, kind):
        return True
    if previous >= BLANK and kind >= BLANK:
        return following < ALONE  # A run of whitespace gives up its last character to what follows.
    return previous not in (SPACE, kind)


class ByteLevelBpe:
    """GPT-2's BPE: a pattern cuts the text, and each word starts out as its bytes."""

    def __init__(self, plan: Plan) -> None:
        model, vocab = plan.model, plan.model["vocab"]
        self._merges, self._pattern = Merges(model), plan.pattern
        self._splits_at_case = plan.pattern in (O200K, TEKKEN)  # As in camelCase.
        # A byte that the vocabulary lacks is left out, as SmolLM2 leaves out some control characters.
        self._byte_ids = np.array([vocab.get(letter, NOTHING) for letter in BYTE_LETTERS], np.int32)
        require(not model.get("unk_token") or NOTHING not in self._byte_ids[_UTF8_BYTES], "unknown bytes")
        tokens, numbers = _bytes_of(vocab), np.fromiter(vocab.values(), np.int64)
        if model.get("ignore_merges"):
            self._whole_words, self._is_cut = build_trie(tokens, numbers), NO_CUTS
        else:
            is_cut, is_left_out = self._merges.unmerged_neighbours(tokens, numbers), self._byte_ids == NOTHING
            is_cut[is_left_out] = is_cut[:, is_left_out] = 0  # The bytes around it will meet.
            self._whole_words, self._is_cut = build_trie(tokens.slice(0, 0), numbers[:0]), is_cut.reshape(-1)
        self._probes = [JoinProbe(plan.splitter, before) for before in ("a", "?!", "\t")]
        self._digits = WordCounter(DIGITS, "a{}") if plan.digits_alone else None
        if self._splits_at_case:
            self._after_capital = JoinProbe(plan.splitter, "A")
            self._before_capital = WordCounter(plan.splitter["pretokenizers"][0], "{}Aa")
        self._table = CharacterTable(self._learn)
        self._rule = rule_table(_starts_gpt2_word)
        self._folds_long_s = not JoinProbe(plan.splitter, "a'ſ").joins(["a"])[0]

    def _learn(self, characters: list[str]) -> ndarray:
        letter, symbol, blank = joins = np.zeros((3, len(characters)), bool)
        letter[:] = self._probes[0].joins(characters)
        # Most are letters, and need no more trials. Only where case counts can one be a symbol too, as a mark is.
        others = np.flatnonzero(~letter | self._splits_at_case)
        joins[1:, others] = [probe.joins([characters[at] for at in others.tolist()]) for probe in self._probes[1:]]
        alone = self._digits.count(characters) == 2 if self._digits else False
        codes = np.array([ord(each) for each in characters])
        tests = [alone, codes == ord(" "), np.isin(codes, [*b"\r\n"]), letter, symbol, blank]
        kinds = np.select(tests, [ALONE, SPACE, NEWLINE, LETTER, SYMBOL, BLANK], NUMBER)
        if not self._splits_at_case:
            return kinds
        upper = self._after_capital.joins(characters) & ~letter
        lower = letter & (self._before_capital.count(characters) == 2)
        return np.select([upper, lower, letter & symbol], [UPPER, LOWER, MARK], kinds)

    def cut(self, texts: Ragged) -> WordBounds:
        if self._pattern == GPT2:
            return cut_chunks(texts, self._table, LIKE_GPT2, self._is_cut)
        return cut_chunks(texts, self._table, LIKE_O200K if self._splits_at_case else LIKE_CL100K)

    def words_in(self, texts: Ragged) -> WordBounds:
        table = self._table
        if self._pattern == GPT2:
            return cut_with(texts, table, cut_by_kinds, table.kinds, self._rule, True)
        settings = (table.kinds, MOST_DIGITS[self._pattern], self._folds_long_s)
        if self._splits_at_case:
            return cut_with(texts, table, cut_like_o200k, *settings, self._pattern == O200K)
        return cut_with(texts, table, cut_like_cl100k, *settings)

    def encode(self, chunks: Ragged) -> Ragged:
        words = self.words_in(chunks)
        symbols = encode_with(words.to_ragged(), _bytes_to_symbols, self._byte_ids, self._whole_words)
        return words.joined(self._merges.apply(symbols))


def _bytes_of(vocab: dict[str, int]) -> Ragged:
    """The bytes of each token. One with a character that stands for no byte gets none, since no text reaches it."""
    byte_of = np.full(max(map(ord, BYTE_LETTERS)) + 2, NOTHING, np.int16)
    byte_of[[*map(ord, BYTE_LETTERS)]] = np.arange(256)
    codes = np.frombuffer("".join(vocab).encode("utf-32-le"), np.uint32)
    spelt = Ragged(byte_of.take(codes, mode="clip"), offsets_of(np.fromiter(map(len, vocab), np.int64)))
    kept = spelt.head(np.where(spelt.sums(spelt.values == NOTHING), 0, spelt.lengths))
    return Ragged(kept.values.astype(np.uint8), kept.offsets)


@kernel
def _bytes_to_symbols(
    text: ndarray, offsets: ndarray, byte_ids: ndarray, whole_words: ndarray, symbols: ndarray, places: ndarray
) -> None:
    count = 0
    for word in range(len(offsets) - 1):
        start, stop = offsets[word], offsets[word + 1]
        token, end = longest_match(whole_words, np.int64(ROOT), text, start, stop)
        if end == stop:
            symbols[count] = token
            count += 1
        else:
            for at in range(start, stop):
                symbol = byte_ids[text[u(at)]]
                symbols[u(count)] = symbol
                count += symbol != NOTHING
        places[word + 1] = count


class MetaspaceBpe:
    """SentencePiece's BPE, as in Llama 2, Mistral and Gemma: a word starts out as characters, or as their bytes.

    The reference merges a whole text as one word. Two characters between which no merge exists can never end up in one
    token, so the text is cut there, and the parts are cached.
    """

    def __init__(self, plan: Plan) -> None:
        vocab = plan.model["vocab"]
        require(METASPACE in vocab, "a vocabulary without a space")
        self._merges = merges = Merges(plan.model)
        self._character_ids = np.full(sys.maxunicode + 1, NOTHING, np.int32)
        for token, number in vocab.items():
            if len(token) == 1:
                self._character_ids[ord(token)] = number
        self._character_ids[ord(" ")] = vocab[METASPACE]
        self._byte_ids = np.array([vocab.get(f"<0x{byte:02X}>", NOTHING) for byte in range(256)], np.int32)
        is_spelt = (self._byte_ids != NOTHING) | np.pad(self._character_ids[:128] != NOTHING, (0, 128))
        require(is_spelt.all(), "unknown bytes")
        require(not np.isin([merges.lefts, merges.rights], self._byte_ids).any(), "merges of fallback bytes")

        tokens = from_strings([token.replace(METASPACE, " ") for token in vocab])
        is_cut = merges.unmerged_neighbours(tokens, np.fromiter(vocab.values(), np.int64))
        is_cut[:, 0x80:0xC0] = 0  # Inside a character.
        is_cut[:, ord(" ")] |= plan.splits_at_spaces
        self._is_cut = is_cut.reshape(-1)

    def cut(self, texts: Ragged) -> WordBounds:
        return cut_with(texts, None, cut_by_pairs, self._is_cut)

    def encode(self, chunks: Ragged) -> Ragged:
        return self._merges.apply(encode_with(chunks, _characters_to_symbols, self._character_ids, self._byte_ids))


@kernel
def _characters_to_symbols(
    text: ndarray, offsets: ndarray, character_ids: ndarray, byte_ids: ndarray, symbols: ndarray, places: ndarray
) -> None:
    count = 0
    for word in range(len(offsets) - 1):
        at = offsets[word]
        while at < offsets[word + 1]:
            code, size = character_at(text, at)
            if character_ids[u(code)] != NOTHING:
                symbols[u(count)] = character_ids[u(code)]
                count += 1
            else:
                for step in range(size):
                    symbols[count + step] = byte_ids[text[at + step]]
                count += size
            at += size
        places[word + 1] = count
