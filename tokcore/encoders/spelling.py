"""The bytes that each token stands for. With them, Arrow turns ids back into text many times faster than `decode`."""

import contextlib
import re
from collections.abc import Iterator

import pyarrow as pa

from tokcore.encoders.engine import Engine, UnencodableText
from tokcore.encoders.hf_json import BYTE_CHARS, METASPACE, Json, byte_level_steps, numbered_pieces

_LATIN_OF = {ord(char): byte for byte, char in BYTE_CHARS.items()}
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
# Between them, these have every byte that UTF-8 uses beyond ASCII. Vocabularies have few of them whole.
_RARE_CHARACTERS = [
    *range(0x80, 0x800, 7),
    *range(0x83F, 0xD800, 0x1F1),
    *range(0xE000, 0xE040),
    *range(0xF000, 0x110000, 0xFFF1),
]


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
