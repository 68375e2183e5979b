"""What a tokenizer family provides: bare ids for text, and the markers that it would put around them.

The checks on the files, texts and ids that every family is given are here too.
"""

import abc
import os
from codecs import BOM_UTF8
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from tokcore import storage
from tokcore.core.blocks import block_of_strings
from tokcore.core.columns import TEXT
from tokcore.core.errors import UsageError
from tokcore.core.ragged import Ragged, slices_of
from tokcore.core.runtime import engine_threads
from tokcore.encoders.hf_json import Json, charsmap_step, steps_in

Token = int | tuple[int, ...]  # One id, or ELMo's row of ids.
PathLike = str | os.PathLike[str]

BYTES_A_THREAD = 1 << 18  # In one call to a library, which takes many times a text's size while it works.


class UncorrectedTokenizer(NamedTuple):
    """A draft: the tokenizer that the vocabulary files make by themselves, before any corrections."""

    definition: Json  # As in a tokenizer.json.
    settings: Mapping[str, Any] = {}  # These name its EOS and pad token.


class Corrections(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a model's configuration changes the draft.

    It counts in the tokenizer's hash, so it holds only what can change some id. See `model_config/builder.py`.
    """

    steps: Json = {}  # The normalizer, pre_tokenizer, post_processor or decoder, each in place of the draft's.
    model: Json = {}  # Settings such as unk_token.
    added_tokens: dict[str, Json | None] = {}  # By spelling. None takes one away.
    special_tokens: dict[str, Json | None] = {}  # The same, for those that count only when special tokens are parsed.
    ids: dict[str, int | None] = {}  # Of "eos" and "pad".

    def applied_to(self, draft: UncorrectedTokenizer) -> UncorrectedTokenizer:
        definition, steps = draft.definition, dict(self.steps)
        if steps.get("normalizer"):
            steps["normalizer"] = _with_charsmap(steps["normalizer"], charsmap_step(definition))
        if changed := self.added_tokens | self.special_tokens:
            tokens = {token["content"]: token for token in definition.get("added_tokens") or []} | changed
            steps["added_tokens"] = sorted(filter(None, tokens.values()), key=lambda token: token["id"])
        settings = dict(draft.settings)
        for role, number in self.ids.items():
            settings |= {f"{role}_token": None, f"{role}_token_id": number}
        return UncorrectedTokenizer(definition | steps | {"model": definition["model"] | self.model}, settings)


def _with_charsmap(normalizer: Json, charsmap: Json | None) -> Json:
    """Puts the draft's own table of characters where the corrections only name its place."""
    steps = [charsmap if step["type"] == "Precompiled" else step for step in steps_in(normalizer)]
    return normalizer if charsmap is None else {"type": "Sequence", "normalizers": steps}


class UnencodableText(UsageError):
    """The fault is the text's, such as a word outside a vocabulary with no unknown token. Other texts may be fine."""


class PairLayout(NamedTuple):
    """A pair is `before` A `between` B `after`."""

    before: tuple[Token, ...] = ()
    between: tuple[Token, ...] = ()
    after: tuple[Token, ...] = ()
    marker_types: tuple[int, ...] = ()  # The token type of each marker, in that order.
    text_types: tuple[int, int] = (0, 1)


class Markers(NamedTuple):
    """The tokens that a tokenizer puts around a text, and its other tokens with a role."""

    before: tuple[Token, ...] = ()
    after: tuple[Token, ...] = ()
    pair: PairLayout | None = PairLayout()  # None if the tokenizer has no layout for pairs that tokcore can follow.
    eos: Token | None = None
    pad: Token | None = None
    unknown: range = range(0)  # The ids that stand for text outside the vocabulary.


class LoadedFile(NamedTuple):
    data: bytes
    name: str  # For messages.

    @classmethod
    def at(cls, path: PathLike) -> "LoadedFile":
        where = storage.absolute(path)
        if not storage.stat(where):
            raise UsageError(f"No such tokenizer file: {os.fspath(path)}. Check the path.")
        return cls(storage.read_bytes(where), os.fspath(path))

    def json(self, kind: Any) -> Any:
        """Raises a ValueError unless the file is JSON of that type."""
        return msgspec.json.decode(self.data.removeprefix(BOM_UTF8), type=kind)


class EngineSource(NamedTuple):
    """What an engine is made from."""

    name: str  # For messages.
    files: Mapping[str, LoadedFile] = {}  # By role, such as "tokenizer.json".
    settings: Mapping[str, Any] = {}  # From the model's config files.
    parse_special_tokens: bool = False
    add_prefix_space: bool = False
    corrections: Corrections = Corrections()


class Engine(abc.ABC):
    """A family's own work. It is made from an `EngineSource`, and must be safe to share between threads."""

    vocab_size: int  # One more than the highest id.
    markers: Markers
    width = 1  # The numbers in one token.
    bytes_a_thread = BYTES_A_THREAD  # The size of the batches that it wants.
    definition: Json | None = None  # Its tokenizer.json, if it runs on the tokenizers library.

    @property
    def restarts_at_gaps(self) -> bool:
        """Whether the ids before a space between two words never depend on what follows.

        If so, only the beginning of a long text is encoded for --max-length.
        """
        return False

    @property
    def accelerator(self) -> str | None:
        """The library that may make the ids in place of the family's own, with its version."""
        return None

    @abc.abstractmethod
    def encode_bare(self, texts: pa.Array) -> Ragged:
        """int32 ids, with no markers, for an Arrow array of valid strings. May raise UnencodableText."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The ids are known to be in range."""

    @abc.abstractmethod
    def find_token(self, text: str) -> Token | None:
        """The token that the vocabulary spells this way, if it has one."""

    def encode_in_slices(self, texts: pa.Array) -> Ragged:
        """`encode_bare` for any amount of text, in batches that keep memory low."""
        parts = slices_of(texts, self.bytes_a_thread * engine_threads())
        return Ragged.stacked([self.encode_bare(part) for part in parts])


class ByteEngine(Engine):
    """The default tokenizer: a byte's id is its value plus 1, and 0 pads, as in TFDS."""

    vocab_size = 257
    restarts_at_gaps = True
    markers = Markers(pad=0)

    def __init__(self, source: EngineSource) -> None:
        """It needs no files."""

    def encode_bare(self, texts: pa.Array) -> Ragged:
        text = Ragged.from_bytes(texts)
        return Ragged(np.add(text.values, 1, dtype=np.int32), text.offsets)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(each - 1 for each in ids if each).decode(errors="replace")

    def find_token(self, text: str) -> int | None:
        return ord(text) + 1 if len(text) == 1 and text.isascii() else None


def text_of(data: bytes, name: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}, line {line}: cut short, or not UTF-8. Fetch or save it again.") from None


def as_strings(texts: Sequence[str] | pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(texts, str | bytes):
        raise TypeError("encode_batch takes a list of texts. For one text, call encode.")
    if isinstance(texts, pa.ChunkedArray):
        texts = texts.combine_chunks()
    if not isinstance(texts, pa.Array):
        texts = block_of_strings(list(texts)).records[TEXT]
    if texts.null_count:
        raise UsageError("A text is null. Drop or fill the nulls first.")
    return texts if texts.type in (pa.string(), pa.large_string()) else texts.cast(pa.large_string())


def checked_ids(ids: Any, vocab_size: int) -> list[int]:
    """Plain ints that are all in range: some engines abort the process on any other."""
    array = np.asarray(ids.as_py() if isinstance(ids, pa.Scalar) else ids).reshape(-1)
    if array.size and array.dtype.kind not in "iu":
        raise UsageError(f"Ids are whole numbers from 0 to {vocab_size - 1}, not {array.dtype} values.")
    outside = array[(array < 0) | (array >= vocab_size)]
    if outside.size:
        raise UsageError(f"Id {outside[0]} is outside the vocabulary, which has ids 0 to {vocab_size - 1}.")
    return array.tolist()
