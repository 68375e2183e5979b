"""Keeps the memory that an engine needs from growing with a record.

A long text that will be truncated is encoded only as far as it is kept, and a huge one is encoded a window at a time.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa

from tokcore.core.ragged import Ragged
from tokcore.encoders.hf_json import LLAMA3, METASPACE, O200K, QWEN2, QWEN3_5, TEKKEN, Json, steps_in

LONG_TEXT = 1 << 16  # Bytes. Shorter texts cost little, and stay together in their batch.
_LAST_GAP = re.compile(r".*[^\W_](?= [^\W_])", re.DOTALL)
# Whatever a letter is normalized to, it is no space and no ASCII punctuation. Byte-level BPE spells a space as Ġ.
_ACROSS_A_GAP = re.compile(r"[^\s▁Ġ!-/:-@\[-`{-~][ ▁Ġ]")

WINDOW_BYTES = 1 << 20
HUGE_TEXT = 4 << 20  # Bytes. Ordinary batches are smaller, and are not cut.
_STRIDE = 1 << 10

# The steps of a tokenizer.json that are known not to look across a gap between two words.
_UNICODE_STEPS = ("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "BertNormalizer", "Precompiled")
_WORD_SPLITTERS = ("Whitespace", "WhitespaceSplit", "BertPreTokenizer")
_OTHER_SPLITTERS = ("ByteLevel", "Metaspace", "Digits", "Punctuation")
_OTHER_SPACES = (" {2,}", r"\s{2,}|[\n\r\t]", r"\A +| +\z", rf"\A{METASPACE}")
_WORD_PATTERNS = (QWEN2, QWEN3_5, LLAMA3, O200K, TEKKEN)
_ONLY_LITERALS = re.compile(r"(\\[^\w ]|[^\\.^$*+?{}\[\]() ▁])*")


def reach_across_gaps(tokens: Iterable[str]) -> bool:
    """Whether a token could join two words. A gap is one space with a letter or digit on each side."""
    return bool(_ACROSS_A_GAP.search("\n".join(tokens)))


def has_long(texts: pa.Array) -> bool:
    return bool((Ragged.from_bytes(texts).lengths > LONG_TEXT).any())


def encode_beginnings(encode: Callable[[pa.Array], Ragged], texts: pa.Array, least: int) -> Ragged:
    """At least the first `least` ids of each text. What follows a gap must not bear on the ids before it."""
    data = Ragged.from_bytes(texts)
    parts, done = [], 0
    for row in np.flatnonzero(data.lengths > LONG_TEXT).tolist():
        if (ids := _beginning(encode, data.slice(row, row + 1).values, least)) is not None:
            parts += [encode(texts[done:row]), ids]
            done = row + 1
    return Ragged.stacked([*parts, encode(texts[done:])])


def _beginning(encode: Callable[[pa.Array], Ragged], text: np.ndarray, least: int) -> Ragged | None:
    """The ids of a beginning of the text that has at least `least`. None if most of the text is needed."""
    size = 16 * least
    while size < len(text) // 2:
        found = _LAST_GAP.match(text[:size].tobytes().decode(errors="ignore"))
        if found and unicodedata.is_normalized("NFKC", found[0][-1]):  # A few letters are normalized to a space.
            ids = encode(pa.array([found[0]], pa.large_string()))
            if len(ids.values) >= least:
                return ids
        size *= 4
    return None


def windows_of(text: np.ndarray, is_seam: Callable[[str], bool]) -> Iterator[tuple[int, int]]:
    """The start and stop of each window of UTF-8 `text`. `is_seam` tells whether one may end between two characters."""
    start = 0
    while start < len(text):
        stop = _next_seam(text, start + WINDOW_BYTES, is_seam)
        yield start, stop
        start = stop


def _next_seam(text: np.ndarray, at: int, is_seam: Callable[[str], bool]) -> int:
    while at < len(text):
        if text[at] & 0xC0 == 0x80:  # Inside a character.
            at += 1
            continue
        stretch = text[at : at + _STRIDE].tobytes().decode(errors="ignore")
        # A text with no seam mostly repeats itself, so each pair is judged once.
        for pair in dict.fromkeys(map(str.__add__, stretch, stretch[1:])):
            if is_seam(pair):
                return at + len(stretch[: stretch.index(pair) + 1].encode())
        at += _STRIDE
    return len(text)


# Whether a tokenizer.json lets a text be cut at a gap.


def restarts_at_gaps(definition: Json) -> bool:
    """Whether the text before a gap between two words gets the same ids, whatever follows. False if in doubt."""
    normalizers, splitters = steps_in(definition.get("normalizer")), steps_in(definition.get("pre_tokenizer"))
    model, added = definition["model"], definition.get("added_tokens") or []
    if not all(map(_keeps_gaps, normalizers)) or not all(map(_looks_only_nearby, splitters)):
        return False
    if reach_across_gaps(token["content"] for token in added) or _can_refuse_text(model):
        return False
    has_spaces = not any(step["type"] == "Replace" and METASPACE in step["content"] for step in normalizers)
    for step in splitters:
        if _splits_at_gaps(step, has_spaces):
            return True
        if step["type"] == "ByteLevel":
            return False
        has_spaces = has_spaces and step["type"] != "Metaspace"
    if isinstance(model["vocab"], list):
        return not reach_across_gaps(piece for piece, _ in model["vocab"])
    return "merges" in model and not model.get("end_of_word_suffix") and not reach_across_gaps(model["vocab"])


def _pattern(step: Json) -> str:
    [pattern] = step["pattern"].values()
    return pattern


def _keeps_gaps(normalizer: Json) -> bool:
    if normalizer["type"] != "Replace":
        return normalizer["type"] in (*_UNICODE_STEPS, "Strip", "Prepend")
    pattern, new = _pattern(normalizer), normalizer["content"]
    if pattern in (" ", r"\s+"):
        return new in (" ", METASPACE)
    return pattern in (*_OTHER_SPACES, "``", "''")


def _looks_only_nearby(splitter: Json) -> bool:
    if splitter["type"] != "Split":
        return (
            splitter["type"] in (*_WORD_SPLITTERS, *_OTHER_SPLITTERS)
            and splitter.get("replacement", METASPACE) == METASPACE
        )
    pattern = _pattern(splitter)
    if pattern == " ":  # Gemma's, which finds no space left.
        return splitter["behavior"] == "MergedWithPrevious"
    is_known = pattern in _WORD_PATTERNS or bool(_ONLY_LITERALS.fullmatch(pattern))
    return is_known and splitter["behavior"] == "Isolated"


def _splits_at_gaps(splitter: Json, has_spaces: bool) -> bool:
    kind = splitter["type"]
    if kind == "Metaspace":
        return splitter.get("split", True)
    if kind == "Split":
        return has_spaces and _pattern(splitter) in _WORD_PATTERNS
    return has_spaces and (kind in _WORD_SPLITTERS or (kind == "ByteLevel" and splitter.get("use_regex", True)))


def _can_refuse_text(model: Json) -> bool:
    """Whether the model lacks an unknown token. Then all of a text must be read, since its end may get it rejected."""
    if isinstance(model["vocab"], list):
        return model.get("unk_id") is None
    return bool(model.get("unk_token")) and model["unk_token"] not in model["vocab"]
