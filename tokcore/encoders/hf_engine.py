"""The engine for any tokenizer.json, and for the families that are turned into one."""

import re
from collections.abc import Sequence
from functools import cached_property
from importlib import metadata

import msgspec
import pyarrow as pa

from tokcore.core.errors import UsageError, cause_of
from tokcore.core.ragged import Ragged
from tokcore.encoders.engine import Engine, EngineSource, Markers, UncorrectedTokenizer
from tokcore.encoders.hf_accelerators import Fastest
from tokcore.encoders.hf_json import (
    LLAMA3,
    METASPACE,
    O200K,
    QWEN2,
    QWEN3_5,
    TEKKEN,
    Json,
    byte_level_steps,
    has_several_splitters,
    steps_in,
)
from tokcore.encoders.hf_reference import COMPILES, Reference, layouts_of
from tokcore.encoders.kernels import BYTES_FOR_A_KERNEL
from tokcore.encoders.long_texts import reach_across_gaps

# The steps that are known not to look across a gap between two words.
_UNICODE_STEPS = ("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "BertNormalizer", "Precompiled")
_WORD_SPLITTERS = ("Whitespace", "WhitespaceSplit", "BertPreTokenizer")
_OTHER_SPLITTERS = ("ByteLevel", "Metaspace", "Digits", "Punctuation")
_OTHER_SPACES = (" {2,}", r"\s{2,}|[\n\r\t]", r"\A +| +\z", rf"\A{METASPACE}")
_WORD_PATTERNS = (QWEN2, QWEN3_5, LLAMA3, O200K, TEKKEN)
_ONLY_LITERALS = re.compile(r"(\\[^\w ]|[^\\.^$*+?{}\[\]() ▁])*")

_NEEDS_OLDER_LIBRARY = re.compile("v1 cannot load|is not supported|does not support")  # As tokenizers 1.x words it.


class HuggingFaceEngine(Engine):
    definition: Json
    bytes_a_thread = BYTES_FOR_A_KERNEL

    def __init__(self, definition: Json, source: EngineSource) -> None:
        # Stored truncation would cut records unseen, and dropout would give other ids on every run.
        self.definition = definition = definition | {"truncation": None, "padding": None}
        if definition["model"].get("dropout"):
            definition["model"]["dropout"] = None
        if source.add_prefix_space:
            _add_prefix_space(definition, source.name)
        self._parse = source.parse_special_tokens
        self._hidden = None if self._parse else _with_special_pieces_hidden(definition)
        try:
            self._reference = self._load(self._hidden or definition)
            self.vocab_size = self._count_ids()
            self.markers = self._find_markers(source)
        except Exception as error:  # tokenizers 0.2x raises a plain Exception.
            raise _unusable(source, error) from error
        self._fastest = Fastest(self._hidden or definition, self._parse, self._reference, self.vocab_size)

    @classmethod
    def of(cls, draft: UncorrectedTokenizer, source: EngineSource) -> "HuggingFaceEngine":
        definition, settings = source.corrections.applied_to(draft)
        return cls(definition, msgspec.structs.replace(source, settings=settings))

    @cached_property
    def accelerator(self) -> str | None:
        return f"fastokens {metadata.version('fastokens')}" if byte_level_steps(self.definition) else None

    @cached_property
    def restarts_at_gaps(self) -> bool:
        return _restarts_at_gaps(self.definition)

    def _load(self, definition: Json) -> Reference:
        return Reference(msgspec.json.encode(definition).decode(), self._parse)

    @cached_property
    def _decoder(self) -> Reference:
        return self._load(self.definition) if self._hidden else self._reference

    def encode_bare(self, texts: pa.Array) -> Ragged:
        return self._fastest.encode_bare(texts)

    def decode(self, ids: Sequence[int]) -> str:
        return self._decoder.decode(ids)

    def find_token(self, text: str) -> int | None:
        lookup = self._reference.tokenizer.token_to_id
        return found if (found := lookup(text)) is not None else lookup(_hide(text))

    def _count_ids(self) -> int:
        """One more than the highest id, since a vocabulary may have gaps."""
        vocab = self.definition["model"].get("vocab")
        ids = [token["id"] for token in self.definition.get("added_tokens") or []]
        highest = max([*ids, *(vocab.values() if isinstance(vocab, dict) else ())], default=0)
        return max(self._reference.tokenizer.get_vocab_size(), highest + 1)

    def _find_markers(self, source: EngineSource) -> Markers:
        model = self.definition["model"]
        unknown = self.find_token(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        return layouts_of(self.definition.get("post_processor"))._replace(
            eos=self._stated("eos", source),
            pad=self._stated("pad", source),
            unknown=range(0) if unknown is None else range(unknown, unknown + 1),
        )

    def _stated(self, role: str, source: EngineSource) -> int | None:
        """The token that the model's own files name for `role`. It is never guessed."""
        if (token := source.settings.get(f"{role}_token")) and (found := self.find_token(token)) is not None:
            return found
        number = source.settings.get(f"{role}_token_id")
        return number if number is not None and 0 <= number < self.vocab_size else None


def draft(source: EngineSource) -> UncorrectedTokenizer:
    try:
        definition = msgspec.json.decode(source.files["tokenizer.json"].removeprefix(b"\xef\xbb\xbf"), type=dict)
    except ValueError as error:
        raise _unusable(source, error) from error
    if not isinstance(definition.get("model"), dict):
        raise _unusable(source, ValueError("it has no model"))
    return UncorrectedTokenizer(definition, source.settings)


def _unusable(source: EngineSource, error: BaseException) -> UsageError:
    if COMPILES and _NEEDS_OLDER_LIBRARY.search(str(error)):
        return UsageError(f"{source.name}: {cause_of(error)}. Install the older library: pip install 'tokenizers<1'.")
    return UsageError(f"{source.name} is cut short or is no tokenizer ({cause_of(error)}). Fetch or save it again.")


def _add_prefix_space(definition: Json, name: str) -> None:
    steps = byte_level_steps(definition)
    if not steps:
        raise UsageError(f"--add-prefix-space is for byte-level BPE, which {name} is not. Leave it out.")
    if has_several_splitters(definition):  # ByteLevel would put a space before each piece that the others cut.
        raise UsageError(f"--add-prefix-space would add spaces inside the text with {name}. Leave it out.")
    definition["pre_tokenizer"] = steps[0] | {"add_prefix_space": True}


def _hide(token: str) -> str:
    """A spelling that no text reaches, since these models never see a space inside a word."""
    return f"\U0010fffd {token}"


def _with_special_pieces_hidden(definition: Json) -> Json | None:
    """A copy in which no text can reach a special token, or None if the model needs no such copy.

    Unigram and word-level models hold `</s>` as a piece too, and would find it in text even with parsing off.
    """
    model, added = dict(definition["model"]), definition.get("added_tokens") or []
    special = {token["content"] for token in added if token.get("special") and len(token["content"]) > 1}

    def spell(token: str) -> str:
        return _hide(token) if token in special else token

    if special and isinstance(model.get("vocab"), list):
        model["vocab"] = [(_hide(each[0]), each[1]) if each[0] in special else each for each in model["vocab"]]
    elif special and model.get("type") == "WordLevel":
        model["vocab"] = {spell(word): number for word, number in model["vocab"].items()}
        model["unk_token"] = spell(model["unk_token"])
    else:
        return None
    return definition | {"model": model, "added_tokens": [t | {"content": spell(t["content"])} for t in added]}


def _restarts_at_gaps(definition: Json) -> bool:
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
