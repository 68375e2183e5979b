"""Reads a tokenizer's own files."""

import os
import re
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

import msgspec

from tokcore import storage
from tokcore.core.errors import UsageError, cause_of, plural

PathLike = str | os.PathLike[str]


def read_file(path: PathLike) -> bytes:
    where = storage.absolute(path)
    if not storage.stat(where):
        raise UsageError(f"No such tokenizer file: {os.fspath(path)}. Check the path.")
    return storage.read_bytes(where)


def text_of(data: bytes, name: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}, line {line}: cut short, or not UTF-8. Fetch or save it again.") from None


def lines_of(data: bytes, name: str) -> list[str]:
    """Only LF and CRLF end a line: a token may hold any other line separator."""
    text = text_of(data, name).replace("\r\n", "\n")
    return text.removesuffix("\n").split("\n") if text else []


# Reads and checks the two files of a byte-level BPE, vocab.json and merges.txt.

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
# A visible byte stands for itself. The others take the characters from U+0100 on, so a space is Ġ.
BYTE_CHARS = {byte: chr(byte) for byte in _VISIBLE} | {byte: chr(256 + i) for i, byte in enumerate(_INVISIBLE)}

_LIKE_A_MARKER = re.compile(r"<.*\w.*>|\[\w+\]")
_CURE = "Copy both files again from one model."


class Bpe(NamedTuple):
    vocab: dict[str, int]
    merges: list[tuple[str, str]]  # The first has the lowest rank.
    markers: list[str]  # Entries such as <|endoftext|>, which no merge makes.

    def definition(self, special: Iterable[str] = (), unknown: str | None = None) -> dict[str, Any]:
        """The same tokenizer as a tokenizer.json."""
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
        return {
            "version": "1.0",
            "added_tokens": [added_token(token, self.vocab[token]) for token in special],
            "normalizer": None,
            "pre_tokenizer": dict(byte_level),
            "post_processor": None,
            "decoder": byte_level,
            "model": {"type": "BPE", "unk_token": unknown, "vocab": self.vocab, "merges": self.merges},
        }


def added_token(content: str, number: int, special: bool = True) -> dict[str, Any]:
    """An entry for the `added_tokens` of a tokenizer.json."""
    switches = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special, "special": special}
    return {"id": number, "content": content, **switches}


def read_ids(data: bytes, name: str) -> dict[str, int]:
    kind = dict[str, Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]
    try:
        ids = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=kind)
    except ValueError as error:
        raise UsageError(f"{name} is cut short or is no vocabulary ({cause_of(error)}). Fetch it again.") from None
    if len(set(ids.values())) < len(ids):
        raise UsageError(f"{name} gives one id to several tokens. Fetch it again.")
    return ids


def read_bpe(vocab_data: bytes, vocab_name: str, merges_data: bytes, merges_name: str) -> Bpe:
    vocab = read_ids(vocab_data, vocab_name)
    if not vocab:
        raise UsageError(f"{vocab_name} has no tokens. Fetch it again.")
    merges, made = [], set()
    for number, line in enumerate(lines_of(merges_data, merges_name), 1):
        if not line.strip() or (number == 1 and line.startswith("#version")):
            continue
        try:
            left, right = line.split()
        except ValueError:
            raise UsageError(f"{merges_name}, line {number}: not two tokens with a space between. {_CURE}") from None
        joined = left + right
        if left not in vocab or right not in vocab or joined not in vocab:
            raise UsageError(f"{merges_name}, line {number}: {line[:60]!r} does not fit {vocab_name}. {_CURE}")
        merges.append((left, right))
        made.add(joined)
    unmade = [token for token in vocab if len(token) > 1 and token not in made]
    markers = [token for token in unmade if _LIKE_A_MARKER.fullmatch(token)]
    # A lost merge leaves a token whose two halves are there. A toy vocabulary may have such tokens on purpose.
    lost = [token for token in unmade if not _LIKE_A_MARKER.fullmatch(token) and _has_halves(token, vocab)]
    if lost and len(vocab) > len(BYTE_CHARS):
        raise UsageError(
            f"{merges_name} is cut short or is another model's: no merge makes {plural(len(lost), 'token')} of "
            f"{vocab_name}, such as {lost[0]!r}. {_CURE}"
        )
    return Bpe(vocab, merges, markers)


def _has_halves(token: str, vocab: dict[str, int]) -> bool:
    return any(token[:cut] in vocab and token[cut:] in vocab for cut in range(1, len(token)))
