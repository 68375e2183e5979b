"""The engines that give the reference's ids faster than it does, and the choice among them.

They are fastokens, the reference itself on many short texts joined into one, and tokcore's kernels. All give equal ids,
which is the only reason why the amount of text may decide between them.
"""

import threading
from functools import cached_property, partial
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.counts import job_bytes, record_use
from tokcore.core.ragged import Ragged, slices_of
from tokcore.core.runtime import engine_threads
from tokcore.encoders import kernels
from tokcore.encoders.engine import BYTES_A_THREAD
from tokcore.encoders.hf_json import Json, added_token, byte_level_steps, can_overlap, has_several_splitters
from tokcore.encoders.hf_reference import COMPILES, Reference, probes_for
from tokcore.encoders.kernels import BYTE_LEVEL, METASPACE_BPE, TOO_LITTLE, UNIGRAM, WORDPIECE, WORTH_A_CALL

if TYPE_CHECKING:
    from tokcore.encoders.kernels.engine import KernelEngine


_WORTH_ACCELERATING = 1 << 15  # Bytes in a batch. Loading fastokens takes longer than encoding a few lines.
_WORTH_JOINING = 400  # Texts are joined if they have fewer bytes than this on average.
_TOO_LONG = 16 << 20  # Bytes in a text. A library needs more memory for a longer one than loading a kernel takes.

SEPARATOR = "\U0010fffe"  # A noncharacter.
_TEXTS_IN_ONE = 200

# Bytes of text on which a kernel saves the time that its tables take to make. tokenizers 0.2x is far slower than 1.x.
WORTH_LOADING = {WORDPIECE: 8 << 20, UNIGRAM: 4 << 20, METASPACE_BPE: 16 << 20, BYTE_LEVEL: 16 << 20}
if not COMPILES:
    WORTH_LOADING = dict.fromkeys(WORTH_LOADING, 4 << 20)


class Accelerator:
    """fastokens, for the byte-level BPE on which it agrees with tokenizers."""

    name = "fastokens"

    def __init__(self, definition: Json, parse_special_tokens: bool) -> None:
        import fastokens

        # tokcore adds the markers itself, and fastokens refuses some post-processors, such as RoBERTa's.
        bare = msgspec.json.encode(definition | {"post_processor": None}).decode()
        self._tokenizer = fastokens.Tokenizer.from_json_str(bare)
        self._split_special_tokens = not parse_special_tokens

    def encode_bare(self, texts: list[str]) -> Ragged:
        ids, offsets = self._tokenizer.encode_batch_flat(texts, False, self._split_special_tokens)
        return Ragged(np.frombuffer(ids, "<i4"), np.frombuffer(offsets, "<i8"))


def _accelerate(definition: Json, parse_special_tokens: bool, reference: Reference) -> Accelerator | None:
    """None if fastokens would be slower, refuses the tokenizer, or differs from `reference` on a probe."""
    steps = byte_level_steps(definition)
    if "merges" not in definition["model"] or not steps or not _finds_added_tokens_alike(definition):
        return None
    if COMPILES and _takes_slow_path(definition):
        return None
    probes = probes_for(definition)
    try:
        accelerator = Accelerator(definition, parse_special_tokens)
        is_same = accelerator.encode_bare(probes).to_arrow() == reference.encode_bare(probes).to_arrow()
    except (ImportError, ValueError, RuntimeError):
        return None
    return accelerator if is_same else None


def _takes_slow_path(definition: Json) -> bool:
    """A prefix space, or a step beside GPT-2's pattern, puts fastokens on a path that beats only tokenizers 0.2x."""
    return any(
        step.get("add_prefix_space") or (has_several_splitters(definition) and step.get("use_regex", True))
        for step in byte_level_steps(definition)
    )


def _finds_added_tokens_alike(definition: Json) -> bool:
    """Whether fastokens finds the added tokens as tokenizers does.

    No probe can show this, since the texts on which the two differ are particular to each token.
    """
    added = definition.get("added_tokens") or []
    if any(token.get("single_word") for token in added):  # They disagree on which characters make a word.
        return False
    strips = any(token.get("lstrip") or token.get("rstrip") for token in added)
    if strips and any(token["content"] != token["content"].strip() for token in added):
        return False
    # tokenizers looks for the raw tokens first, and then for the others in the normalized text that is left.
    normalized = {token["content"] for token in added if token.get("normalized")}
    raw = {token["content"] for token in added} - normalized
    return not (normalized and definition.get("normalizer")) and not can_overlap(raw, normalized)


class _Joiner:
    """Encodes many short texts as one, since each would cost more for its Python objects than for its tokens.

    tokenizers first cuts a text at its added tokens, and treats each part as it would a whole text. So an added token
    between the texts keeps them apart.
    """

    def __init__(self, definition: Json, parse_special_tokens: bool, vocab_size: int) -> None:
        separator = added_token(SEPARATOR, vocab_size, special=False) | {"normalized": False}
        extended = definition | {"added_tokens": [*(definition.get("added_tokens") or []), separator]}
        self._reference = Reference(extended, parse_special_tokens)
        self.separator_id = self._reference.tokenizer.token_to_id(SEPARATOR)

    def encode_bare(self, texts: pa.Array) -> Ragged | None:
        """None if a text holds the separator."""
        edges = np.append(np.arange(0, len(texts), _TEXTS_IN_ONE), len(texts))
        groups = pc.binary_join(pa.LargeListArray.from_arrays(edges, texts), pa.scalar(SEPARATOR, texts.type))
        ids = self._reference.encode_bare([group + SEPARATOR for group in groups.to_pylist()]).values
        is_separator = ids == self.separator_id
        ends = np.flatnonzero(is_separator)
        if len(ends) != len(texts):
            return None
        return Ragged(ids[~is_separator], np.append(0, ends - np.arange(len(ends))))


def _joiner_for(definition: Json, parse_special_tokens: bool, vocab_size: int) -> _Joiner | None:
    """Only for BERT's steps, which look neither past a part's ends nor at its place in the text."""
    steps = [(definition.get(step) or {}).get("type") for step in ("normalizer", "pre_tokenizer")]
    looks_around = any(
        token.get("single_word") or token.get("lstrip") or token.get("rstrip") or SEPARATOR in token["content"]
        for token in definition.get("added_tokens") or []
    )
    if steps != ["BertNormalizer", "BertPreTokenizer"] or looks_around:
        return None
    joiner = _Joiner(definition, parse_special_tokens, vocab_size)
    # In a vocabulary with gaps, tokenizers may give the separator an id that is taken.
    return joiner if joiner.separator_id == vocab_size else None


class _KernelLoader:
    """Decides whether a kernel is worth loading. For one thread at a time."""

    def __init__(self, definition: Json, parse_special_tokens: bool, reference: Reference) -> None:
        self._definition, self._parse, self._reference = definition, parse_special_tokens, reference
        self.obstacle = ""  # Why no kernel can run, once that is known.

    @cached_property
    def plan(self) -> kernels.Plan | None:
        if kernels.are_switched_off():
            self.obstacle = f"{kernels.SWITCH} is set"
            return None
        try:
            return kernels.plan_for(self._definition)
        except kernels.UnsupportedError as error:
            self.obstacle = f"no kernel takes {error}"
        except KeyError as error:  # The reference has a default for it, which a kernel must not guess.
            self.obstacle = f"no kernel takes a tokenizer.json that leaves out {error}"
        return None

    def repays(self, size: int) -> bool:
        return self.plan is not None and size >= WORTH_LOADING[self.plan.family]

    @cached_property
    def engine(self) -> "KernelEngine | None":
        from tokcore.encoders.kernels.engine import TokenizersStages, tried

        if not self.plan:
            return None
        stages = partial(TokenizersStages, self.plan, self._parse, self._reference.tokenizer.token_to_id)
        engine, self.obstacle = tried(stages, self._reference, probes_for(self._definition))
        return engine


class Fastest:
    """Gives each batch to the engine that is fastest for it."""

    def __init__(self, definition: Json, parse_special_tokens: bool, reference: Reference, vocab_size: int) -> None:
        """`definition` is the one that `reference` was loaded from."""
        self._definition, self._parse = definition, parse_special_tokens
        self._reference, self._vocab_size = reference, vocab_size
        self.kernels = _KernelLoader(definition, parse_special_tokens, reference)
        self._loading = threading.Lock()
        self._seen = 0

    @cached_property
    def engine(self) -> Accelerator | Reference:
        """The fastest of the libraries."""
        return _accelerate(self._definition, self._parse, self._reference) or self._reference

    @cached_property
    def joiner(self) -> _Joiner | None:
        return _joiner_for(self._definition, self._parse, self._vocab_size)

    def encode_bare(self, texts: pa.Array) -> Ragged:
        if kernel := self._kernel_for(Ragged.from_bytes(texts)):
            return kernel.encode_bare(texts)
        return Ragged.stacked([*map(self._with_a_library, slices_of(texts, BYTES_A_THREAD * engine_threads()))])

    def _kernel_for(self, records: Ragged) -> "KernelEngine | None":
        """A large job starts on its kernel. Other callers change over once they have brought enough text."""
        size = len(records.values)
        with self._loading:
            self._seen += size
            is_needed = size > _TOO_LONG and records.lengths.max() > _TOO_LONG
            is_worth_it = size >= WORTH_A_CALL and self.kernels.repays(max(self._seen, job_bytes()))
            return self.kernels.engine if is_needed or is_worth_it else None

    def _with_a_library(self, texts: pa.Array) -> Ragged:
        size = len(Ragged.from_bytes(texts).values)
        if size < _WORTH_ACCELERATING and "engine" not in vars(self):
            record_use(self._reference.name, size, self.kernels.obstacle or TOO_LITTLE)
            return self._reference.encode_bare(texts.to_pylist())
        with self._loading:
            engine = self.engine
            joiner = self.joiner if _WORTH_ACCELERATING <= size < _WORTH_JOINING * len(texts) else None
        is_fast = engine is not self._reference and not _takes_slow_path(self._definition)
        record_use(engine.name, size, None if is_fast else self.kernels.obstacle or TOO_LITTLE)
        return (joiner and joiner.encode_bare(texts)) or engine.encode_bare(texts.to_pylist())
