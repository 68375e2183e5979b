"""The bytes that each token stands for. With them, a kernel turns ids back into text far faster than `decode`."""

import contextlib
import re
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from tokcore.core.jit import kernel, load8, store8, u
from tokcore.core.ragged import Ragged, offsets_of
from tokcore.core.schema import END_OF_STRING
from tokcore.encoders.engine import Engine, UnencodableText
from tokcore.encoders.hf_json import BYTE_CHARS, METASPACE, Json, byte_level_steps, numbered_pieces

# How a special token is spelt. It parts words as a space does, and shows where a message ends.
MARKER = END_OF_STRING.encode()
_LATIN_OF = {ord(char): byte for byte, char in BYTE_CHARS.items()}
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
# Between them, these have every byte that UTF-8 uses beyond ASCII. Vocabularies have few of them whole.
_RARE_CHARACTERS = [
    *range(0x80, 0x800, 7),
    *range(0x83F, 0xD800, 0x1F1),
    *range(0xE000, 0xE040),
    *range(0xF000, 0x110000, 0xFFF1),
]


class Speller:
    def __init__(self, tokens: list[bytes]) -> None:
        """`tokens` has the bytes of each id."""
        self.tokens = tokens
        # With room after the last, since they are copied eight bytes at a time.
        self._spelt = Ragged.from_bytes(pa.array([*tokens, bytes(8)], pa.large_binary()))

    @classmethod
    def of(cls, engine: Engine | None) -> "Speller":
        """With no tokenizer, the ids are the bytes of the text."""
        if engine is None:
            return cls([bytes([byte]) for byte in range(256)])
        if engine.width > 1:  # ELMo's ids are a word's bytes plus 1, between two marks and before some padding.
            return cls([b"", *(bytes([byte]) for byte in range(256)), MARKER, MARKER, b"", b" ", b""])

        def is_special(token: int) -> bool:
            return token not in engine.markers.unknown and bool(engine.decode([token]).strip())

        return cls([MARKER if each == b" " and is_special(n) else each for n, each in enumerate(spellings(engine))])

    def token_starts(self, ids: Ragged) -> np.ndarray:
        """The byte of `text_of(ids).values` at which each token starts, and then the end."""
        return offsets_of(self._spelt.lengths[ids.values])

    def text_of(self, ids: Ragged) -> Ragged:
        if ids.values.dtype == np.uint8:  # They are text already.
            return ids
        if ids.values.ndim > 1:
            ids = Ragged(ids.values.reshape(-1), ids.offsets * ids.values.shape[1])
        edges = np.zeros(len(ids) + 1, np.int64)
        spell = partial(_spell, ids.values, ids.offsets, self._spelt.values, self._spelt.offsets)
        text = np.empty(8 * len(ids.values) + 8, np.uint8)  # Nearly always enough. If not, the kernel says how much is.
        if (size := spell(text, edges)) + 8 > len(text):
            spell(text := np.empty(size + 8, np.uint8), edges)
        return Ragged(text[:size], edges)


@kernel
def _spell(
    ids: np.ndarray, offsets: np.ndarray, spelt: np.ndarray, starts: np.ndarray, text: np.ndarray, edges: np.ndarray
) -> int:
    """`edges` gets the end of each row. An id beyond the vocabulary, as a damaged shard can have, is 8 NULs."""
    size, last, room = 0, u(len(starts) - 2), len(text) - 8
    for row in range(len(offsets) - 1):
        for at in range(offsets[row], offsets[row + 1]):
            token = min(u(ids[u(at)]), last)
            start, length = starts[token], starts[token + u(1)] - starts[token]
            store8(text, min(size, room), load8(spelt, start))
            if length > 8:
                for done in range(8, length, 8):
                    store8(text, min(size + done, room), load8(spelt, start + done))
            size += length
        edges[row + 1] = size
    return size


def spellings(engine: Engine) -> list[bytes]:
    """The bytes of each id. A special or unknown token is spelt as a space."""
    spelt = dict(_from_definition(engine.definition) if engine.definition else _by_decoding(engine))
    markers = engine.markers
    special = {*markers.before, *markers.after, markers.eos, markers.pad, *markers.unknown}
    return [b" " if number in special else spelt.get(number, b" ") for number in range(engine.vocab_size)]


def _from_definition(definition: Json) -> Iterator[tuple[int, bytes]]:
    """Each id of a tokenizer.json, with its bytes."""
    model, is_byte_level = definition["model"], bool(byte_level_steps(definition))
    joins, ends = model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""
    space = b" " if joins or model.get("type") == "WordLevel" else b""  # These models' pieces hold no spaces.
    for piece, number in numbered_pieces(definition):
        before = b"" if joins and piece.startswith(joins) else space
        after = b" " if ends and piece.endswith(ends) else b""
        yield number, before + bytes_of(piece.removeprefix(joins).removesuffix(ends), is_byte_level) + after
    for token in definition.get("added_tokens") or []:
        yield token["id"], b" " if token.get("special") else space + token["content"].encode()


def bytes_of(piece: str, is_byte_level: bool = False) -> bytes:
    """The bytes of a piece, which is spelt as byte-level BPE does or else as SentencePiece does."""
    if is_byte_level:
        return piece.translate(_LATIN_OF).encode("latin-1", "replace")
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace(METASPACE, " ").encode()


def _by_decoding(engine: Engine) -> Iterator[tuple[int, bytes]]:
    # After another token, since a decoder drops the space that a text starts with.
    lead = _ids_of(engine, "a")
    skipped = len(engine.decode(lead))
    for number in range(engine.vocab_size):
        yield number, engine.decode([*lead, number])[skipped:].encode()
    # A token that is one byte of a character decodes as U+FFFD. Encoding that character shows which byte it is.
    for character in map(chr, _RARE_CHARACTERS):
        data = character.encode()
        ids = _ids_of(engine, character)[-len(data) :]
        if len(ids) == len(data) and all(engine.decode([number]) == "\ufffd" for number in ids):
            yield from ((number, bytes([byte])) for number, byte in zip(ids, data, strict=True))


def _ids_of(engine: Engine, text: str) -> list[int]:
    with contextlib.suppress(UnencodableText):
        return engine.encode_bare(pa.array([text])).values.tolist()
    return []
