"""What a tokenizer family provides: bare ids for text, and the markers that it would put around them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np
import pyarrow as pa

from tokcore.core.blocks import block_of_strings
from tokcore.core.columns import TEXT
from tokcore.core.errors import UsageError
from tokcore.core.ragged import Ragged

# How a model's configuration changes the tokenizer that its vocabulary files would make by themselves.

Json = dict[str, Any]


class UncorrectedTokenizer(NamedTuple):
    """A tokenizer before its corrections."""

    definition: Json  # As in a tokenizer.json.
    settings: Mapping[str, Any]


class Corrections(msgspec.Struct, frozen=True, omit_defaults=True):
    """Holds only what changes some id, so that a configuration that is merely spelt anew changes no hash."""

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


def steps_in(step: Json | None) -> list[Json]:
    """A normalizer, pre-tokenizer or post-processor as a flat list."""
    if step and step.get("type") == "Sequence":
        inner = step.get("normalizers") or step.get("pretokenizers") or step.get("processors") or []
        return [each for part in inner for each in steps_in(part)]
    return [step] if step else []


def charsmap_step(definition: Json) -> Json | None:
    """SentencePiece's table of characters. It is too large for a manifest, so corrections only name its place."""
    return next((step for step in steps_in(definition.get("normalizer")) if step.get("type") == "Precompiled"), None)


def _with_charsmap(normalizer: Json, charsmap: Json | None) -> Json:
    steps = [charsmap if step["type"] == "Precompiled" else step for step in steps_in(normalizer)]
    return normalizer if charsmap is None else {"type": "Sequence", "normalizers": steps}


Token = int | tuple[int, ...]  # One id, or ELMo's row of ids.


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
    before: tuple[Token, ...] = ()
    after: tuple[Token, ...] = ()
    pair: PairLayout | None = PairLayout()  # None if the tokenizer has no layout for pairs that tokcore can follow.
    eos: Token | None = None
    pad: Token | None = None
    unknown: range = range(0)  # The ids that stand for text outside the vocabulary.


class EngineSource(msgspec.Struct, frozen=True):
    """What an engine is made from."""

    name: str  # For messages.
    files: Mapping[str, bytes]  # By role, such as "tokenizer.json".
    settings: Mapping[str, Any]  # From the model's config files.
    parse_special_tokens: bool = False
    add_prefix_space: bool = False
    paths: Mapping[str, str] = {}  # By role, for messages.
    corrections: Corrections = Corrections()

    def name_of(self, role: str) -> str:
        return self.paths.get(role, self.name)


class Engine(Protocol):
    """Safe to share between threads.

    It may also have `restarts_at_gaps`, true if the ids before a space between two words never depend on what follows.
    Then only the beginning of a long text is encoded for --max-length.
    With `bytes_a_thread` it asks for batches of another size than usual.
    """

    @property
    def vocab_size(self) -> int: ...

    @property
    def width(self) -> int: ...

    @property
    def markers(self) -> Markers: ...

    def encode_bare(self, texts: pa.Array) -> Ragged:
        """int32 ids, with no markers, for an Arrow array of valid strings. May raise UnencodableText."""

    def decode(self, ids: Sequence[int]) -> str:
        """The ids are known to be in range."""

    def find_token(self, text: str) -> Token | None: ...


# Checks the texts and ids that callers pass to a tokenizer.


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
