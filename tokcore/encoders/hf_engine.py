"""The engine for any tokenizer.json, and for the families that are turned into one."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib import metadata
from typing import Any

import pyarrow as pa

from tokcore.core.errors import UsageError, cause_of
from tokcore.core.ragged import Ragged
from tokcore.encoders.engine import Engine, EngineSource, Markers, UncorrectedTokenizer
from tokcore.encoders.hf_accelerators import Fastest
from tokcore.encoders.hf_json import Json, byte_level_steps, has_several_splitters, highest_id
from tokcore.encoders.hf_reference import COMPILES, Reference, layouts_of
from tokcore.encoders.kernels import BYTES_FOR_A_KERNEL
from tokcore.encoders.long_texts import restarts_at_gaps

_NEEDS_OLDER_LIBRARY = re.compile("v1 cannot load|is not supported|does not support")  # As tokenizers 1.x words it.


class HuggingFaceEngine(Engine):
    definition: Json
    bytes_a_thread = BYTES_FOR_A_KERNEL

    def __init__(self, draft: UncorrectedTokenizer, source: EngineSource) -> None:
        definition, settings = source.corrections.applied_to(draft)
        # Stored truncation would cut records unseen, and dropout would give other ids on every run.
        self.definition = definition = definition | {"truncation": None, "padding": None}
        if definition["model"].get("dropout"):
            definition["model"]["dropout"] = None
        if source.add_prefix_space:
            _add_prefix_space(definition, source.name)
        parse = source.parse_special_tokens
        self._hidden = None if parse else _with_special_pieces_hidden(definition)
        try:
            self._reference = Reference(self._hidden or definition, parse)
            # A vocabulary may have gaps, which the library does not count.
            self.vocab_size = max(self._reference.tokenizer.get_vocab_size(), highest_id(definition) + 1)
            self.markers = self._find_markers(settings)
        except Exception as error:  # tokenizers 0.2x raises a plain Exception.
            raise _unusable(source, error) from error
        self._fastest = Fastest(self._hidden or definition, parse, self._reference, self.vocab_size)

    @cached_property
    def accelerator(self) -> str | None:
        return f"fastokens {metadata.version('fastokens')}" if byte_level_steps(self.definition) else None

    @cached_property
    def restarts_at_gaps(self) -> bool:
        return restarts_at_gaps(self.definition)

    @cached_property
    def _decoder(self) -> Reference:
        return Reference(self.definition) if self._hidden else self._reference

    def encode_bare(self, texts: pa.Array) -> Ragged:
        return self._fastest.encode_bare(texts)

    def decode(self, ids: Sequence[int]) -> str:
        return self._decoder.decode(ids)

    def find_token(self, text: str) -> int | None:
        lookup = self._reference.tokenizer.token_to_id
        return found if (found := lookup(text)) is not None else lookup(_hide(text))

    def _find_markers(self, settings: Mapping[str, Any]) -> Markers:
        model = self.definition["model"]
        unknown = self.find_token(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        return layouts_of(self.definition.get("post_processor"))._replace(
            eos=self._stated("eos", settings),
            pad=self._stated("pad", settings),
            unknown=range(0) if unknown is None else range(unknown, unknown + 1),
        )

    def _stated(self, role: str, settings: Mapping[str, Any]) -> int | None:
        """The token that the model's own files name for `role`. It is never guessed."""
        if (token := settings.get(f"{role}_token")) and (found := self.find_token(token)) is not None:
            return found
        number = settings.get(f"{role}_token_id")
        return number if number is not None and 0 <= number < self.vocab_size else None


def draft(source: EngineSource) -> UncorrectedTokenizer:
    try:
        definition = source.files["tokenizer.json"].json(dict)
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
