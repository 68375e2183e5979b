"""Byte-pair encoding, over bytes as in GPT-2 and over characters as in SentencePiece."""

import sys

import numpy as np
from numpy import ndarray

from tokcore.core.jit import inlined, kernel, u
from tokcore.core.ragged import Ragged, offsets_of
from tokcore.encoders.hf_json import METASPACE, Json
from tokcore.encoders.hf_reference import BYTE_LETTERS, JoinProbe, WordCounter
from tokcore.encoders.kernels import Plan, require
from tokcore.encoders.kernels.pretokenizers import (
    ALONE,
    BLANK,
    LETTER,
    LOWER,
    MARK,
    NEWLINE,
    NO_CUTS,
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
from tokcore.encoders.kernels.rows import CharacterTable, WordBounds, character_at, encode_with, from_strings
from tokcore.encoders.kernels.trie import NOTHING, ROOT, build_trie, longest_match

_ID_BITS = 21  # Two ids and a rank fit into one entry of the table.
_RANK_MASK = (1 << _ID_BITS) - 1
_FREE = -1
_NO_MERGE = 1 << 62
_GONE = -1

_UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]


class _Merges:
    """Byte-pair encoding itself: merges the pair with the lowest rank, the leftmost first, until none is left."""

    def __init__(self, model: Json) -> None:
        vocab, merges = model["vocab"], model["merges"]
        require(max(len(merges), *vocab.values()) < _RANK_MASK, "over two million tokens")
        if merges and isinstance(merges[0], str):
            merges = [merge.split(" ") for merge in merges]
        self.lefts = np.array([vocab[left] for left, _ in merges], np.int64)
        self.rights = np.array([vocab[right] for _, right in merges], np.int64)
        self._results = np.array([vocab[left + right] for left, right in merges], np.int32)
        self._table = np.full(1 << (3 * len(merges) + 1).bit_length(), _FREE, np.int64)
        self._sieve = np.zeros(len(self._table) // 2, np.uint8)
        _insert_all(self.lefts, self.rights, self._table, self._sieve)

    def unmerged_neighbours(self, tokens: Ragged, numbers: ndarray) -> ndarray:
        """1 at [a, b] if no merge joins a token that ends in the byte a to one that starts with b."""
        require(len(np.unique(numbers)) == len(numbers), "two tokens with one id")
        first_byte, last_byte = np.zeros((2, numbers.max() + 1), np.uint8)
        first_byte[numbers] = tokens.values.take(tokens.offsets[:-1], mode="clip")
        last_byte[numbers] = tokens.values.take(tokens.offsets[1:] - 1, mode="clip")
        unmerged = np.ones((256, 256), np.uint8)
        unmerged[last_byte[self.lefts], first_byte[self.rights]] = 0
        return unmerged

    def apply(self, symbols: Ragged) -> Ragged:
        """Each row is a word, as the ids that it starts out with."""
        room = int(symbols.lengths.max()) + 1
        tree, before, after = np.empty(2 * room, np.int64), np.empty(room, np.int32), np.empty(room, np.int32)
        return encode_with(symbols, _merge_all, self._table, self._sieve, self._results, tree, before, after)


@inlined
def _bit_for(sieve: ndarray, pair: int) -> int:
    """Most pairs do not merge. The sieve tells so for nearly all of them, and is small enough to stay in the cache."""
    return (pair * 0x9E3779B97F4A7C1 >> 36) & (8 * len(sieve) - 1)


@inlined
def _entry_for(table: ndarray, pair: int) -> int:
    mask = len(table) - 1
    entry = (pair * 0x9E3779B97F4A7C1 >> 40) & mask
    while table[u(entry)] >> _ID_BITS != pair and table[u(entry)] != _FREE:
        entry = (entry + 1) & mask
    return entry


@kernel
def _insert_all(lefts: ndarray, rights: ndarray, table: ndarray, sieve: ndarray) -> None:
    for rank in range(len(lefts)):
        pair = lefts[rank] << _ID_BITS | rights[rank]
        table[_entry_for(table, pair)] = pair << _ID_BITS | rank
        bit = _bit_for(sieve, pair)
        sieve[bit >> 3] |= 1 << (bit & 7)


@inlined
def _priority(table: ndarray, sieve: ndarray, left: int, right: int, at: int) -> int:
    """Sorts merges by their rank, and then by their place."""
    pair = left << _ID_BITS | right
    bit = _bit_for(sieve, pair)
    entry = table[u(_entry_for(table, pair))] if sieve[u(bit >> 3)] >> (bit & 7) & 1 else _FREE
    return _NO_MERGE if entry == _FREE else (entry & _RANK_MASK) << 32 | at


@inlined
def _update(tree: ndarray, node: int, priority: int) -> None:
    tree[u(node)] = priority
    while node > 1:
        priority = min(priority, tree[u(node ^ 1)])
        node >>= 1
        tree[u(node)] = priority


@kernel
def _merge_all(
    symbols: ndarray,
    offsets: ndarray,
    table: ndarray,
    sieve: ndarray,
    results: ndarray,
    tree: ndarray,
    before: ndarray,
    after: ndarray,
    ids: ndarray,
    places: ndarray,
) -> None:
    """A word is a linked list. Each node of `tree` has the best merge below it, so a long word takes n log n steps."""
    count = 0
    for word in range(len(offsets) - 1):
        start, size = offsets[word], offsets[word + 1] - offsets[word]
        for at in range(size):
            before[at], after[at], tree[u(size + at)] = at - 1, at + 1, _NO_MERGE
            if at + 1 < size:
                tree[u(size + at)] = _priority(table, sieve, symbols[u(start + at)], symbols[u(start + at + 1)], at)
        for node in range(size - 1, 0, -1):
            tree[u(node)] = min(tree[u(2 * node)], tree[u(2 * node + 1)])
        while size > 1 and tree[1] != _NO_MERGE:
            at, merged = tree[1] & 0xFFFFFFFF, results[u(tree[1] >> 32)]
            left, gone = np.int64(before[u(at)]), np.int64(after[u(at)])
            right = np.int64(after[u(gone)])
            symbols[u(start + at)], symbols[u(start + gone)] = merged, _GONE
            after[u(at)], before[u(right)] = right, at
            with_right = _priority(table, sieve, merged, symbols[u(start + right)], at) if right < size else _NO_MERGE
            if left >= 0:
                _update(tree, size + left, _priority(table, sieve, symbols[u(start + left)], merged, left))
            _update(tree, size + gone, np.int64(_NO_MERGE))
            _update(tree, size + at, with_right)
        for at in range(start, start + size):
            ids[u(count)] = symbols[u(at)]
            count += symbols[u(at)] != _GONE
        places[word + 1] = count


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
        self._merges, self._plan = _Merges(model), plan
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
        self._probes = [JoinProbe(plan.pattern, before) for before in ("a", "?!", "\t")]
        self._digits = WordCounter({"type": "Digits", "individual_digits": True}) if plan.digits_alone else None
        if plan.splits_at_case:
            self._after_capital, self._words = (
                JoinProbe(plan.pattern, "A"),
                WordCounter(plan.pattern["pretokenizers"][0]),
            )
        self._table = CharacterTable(self._learn)
        self._rule = rule_table(_starts_gpt2_word)
        self._folds_long_s = not JoinProbe(plan.pattern, "a'ſ").joins(["a"])[0]

    def _learn(self, characters: list[str]) -> ndarray:
        letter, symbol, blank = (probe.joins(characters) for probe in self._probes)
        alone = self._digits.count([f"a{each}" for each in characters]) == 2 if self._digits else False
        codes = np.array([ord(each) for each in characters])
        tests = [alone, codes == ord(" "), np.isin(codes, [*b"\r\n"]), letter, symbol, blank]
        kinds = np.select(tests, [ALONE, SPACE, NEWLINE, LETTER, SYMBOL, BLANK], NUMBER)
        if not self._plan.splits_at_case:
            return kinds
        upper = self._after_capital.joins(characters) & ~letter
        lower = letter & (self._words.count([f"{each}Aa" for each in characters]) == 2)
        return np.select([upper, lower, letter & symbol], [UPPER, LOWER, MARK], kinds)

    def cut(self, texts: Ragged) -> WordBounds:
        table, plan = self._table, self._plan
        settings = (table.kinds, plan.most_digits, self._folds_long_s)
        if plan.splits_at_case:
            return cut_with(texts, table, cut_like_o200k, *settings, plan.joins_contractions)
        if plan.most_digits:
            return cut_with(texts, table, cut_like_cl100k, *settings)
        return cut_with(texts, table, cut_by_kinds, table.kinds, self._rule, True, self._is_cut)

    def encode(self, words: Ragged) -> Ragged:
        return self._merges.apply(encode_with(words, _bytes_to_symbols, self._byte_ids, self._whole_words))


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
        self._merges = merges = _Merges(plan.model)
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

    def encode(self, words: Ragged) -> Ragged:
        return self._merges.apply(encode_with(words, _characters_to_symbols, self._character_ids, self._byte_ids))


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
