"""Compiled kernels that give the ids of the tokenizers library. `engine.py` has the order of their stages.

This module reads from a tokenizer.json what the kernels must do, or says why they cannot.
"""

import os
from dataclasses import dataclass, field
from enum import Enum, auto

from tokcore.encoders import hf_json
from tokcore.encoders.hf_json import MARK_SPACES, METASPACE, Json, model_type_of, steps_in, substitute

SWITCH = "TOKCORE_NO_KERNELS"  # An environment variable.
WORDPIECE, UNIGRAM, BYTE_LEVEL, METASPACE_BPE = "WordPiece", "Unigram", "byte-level BPE", "Metaspace BPE"
WORTH_A_CALL = 1 << 12  # Bytes in a batch. For fewer, a pass through all of a kernel's stages does not pay.
BYTES_FOR_A_KERNEL = 3 << 20  # In a batch. The GIL is held between its stages, so it does better on large ones.
TOO_LITTLE = "there was too little text to repay a faster engine"

MOST_DIGITS = {hf_json.LLAMA3: 3, hf_json.QWEN2: 1, hf_json.O200K: 3, hf_json.TEKKEN: 1}  # In one word, by pattern.

_PREPEND = {"type": "Prepend", "prepend": METASPACE}
_SQUEEZES = [substitute(" {2,}", " "), substitute(" {2,}", METASPACE)]


class UnsupportedError(Exception):
    """The message completes "no kernel takes"."""


class Prefix(Enum):
    """When a text, or a part of it between added tokens, gets a space before it."""

    NEVER = auto()
    IF_FIRST_AND_MISSING = auto()
    IF_MISSING = auto()
    ALWAYS = auto()


_SCHEMES = {"never": Prefix.NEVER, "first": Prefix.IF_FIRST_AND_MISSING, "always": Prefix.IF_MISSING}


@dataclass
class Plan:
    """A tokenizer, in the terms of the kernels."""

    model: Json
    added_tokens: list[Json]
    family: str = ""
    normalizer: Json | None = None  # The one that works on characters.
    tidying: list[Json] = field(default_factory=list)  # Those after it, which work on whitespace.
    prefix: Prefix = Prefix.NEVER
    has_markers: bool = False  # Whether the vocabulary writes a space as ▁.
    marks_in_normalizer: bool = False  # Whether the normalizer writes that, and not the pre-tokenizer.
    drops_whitespace: bool = False
    splits_at_spaces: bool = False
    splitter: Json = field(default_factory=dict)  # The byte-level pre-tokenizer, with no prefix and no Digits step.
    pattern: str = hf_json.GPT2  # By which it cuts.
    digits_alone: bool = False


def are_switched_off() -> bool:
    return os.environ.get(SWITCH, "0") not in ("", "0")


def require(condition: object, what: str) -> None:
    if not condition:
        raise UnsupportedError(what)


def plan_for(definition: Json) -> Plan:
    known = {"truncation", "padding", *hf_json.tokenizer({})}
    others = [key for key in definition.keys() - known if definition[key]]
    require(definition.get("version", "1.0") == "1.0" and not others, "this version of tokenizer.json")
    plan = Plan(definition["model"], definition.get("added_tokens") or [])
    require(all(token["content"] for token in plan.added_tokens), "an empty added token")
    _read_normalizers(plan, steps_in(definition.get("normalizer")))
    steps, model = steps_in(definition.get("pre_tokenizer")), plan.model
    kind = model_type_of(definition)
    if kind == WORDPIECE and "max_input_chars_per_word" in model:
        require(_types(steps) == ["BertPreTokenizer"] and not plan.has_markers, _describe(steps))
        require(model["unk_token"] in model["vocab"], "a vocabulary without its unknown token")
        plan.family = WORDPIECE
    elif kind == UNIGRAM:
        _read_metaspace(plan, steps)
        require(plan.splits_at_spaces, "Unigram that does not split at spaces")
        require(model.get("unk_id") is not None, "Unigram without an unknown token")
        require(not model.get("byte_fallback"), "Unigram with byte fallback")
        plan.family = UNIGRAM
    else:
        require(kind == "BPE", "this kind of model")
        affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        require(not affixes, "BPE that marks the parts of a word")
        plan.family = BYTE_LEVEL if "ByteLevel" in _types(steps) else METASPACE_BPE
        if plan.family == BYTE_LEVEL:
            _read_byte_level(plan, steps)
        else:
            _read_metaspace(plan, steps)
            require(model.get("byte_fallback") and not model.get("ignore_merges"), "BPE without byte fallback")
    return plan


def _types(steps: list[Json]) -> list[str]:
    return [str(step.get("type")) for step in steps]


def _describe(steps: list[Json]) -> str:
    return f"this model after the pre-tokenizer {' + '.join(_types(steps)) or 'None'}"


def _read_normalizers(plan: Plan, steps: list[Json]) -> None:
    if steps in ([MARK_SPACES], [_PREPEND, MARK_SPACES]):
        plan.has_markers = plan.marks_in_normalizer = True
        plan.prefix = Prefix.ALWAYS if _PREPEND in steps else Prefix.NEVER
        return
    if steps and steps[0].get("type") in ("BertNormalizer", "Precompiled", "NFC"):
        plan.normalizer, *steps = steps
    for step in steps:
        require(step.get("type") == "Strip" or step in _SQUEEZES, f"the normalizer {step.get('type')}")
    plan.tidying = steps


def _read_metaspace(plan: Plan, steps: list[Json]) -> None:
    if plan.marks_in_normalizer:
        # Gemma 3 splits at spaces, of which none is left.
        is_idle = all(s.get("type") == "Split" and s["pattern"] == {"String": " "} and not s["invert"] for s in steps)
        require(is_idle, _describe(steps))
        return
    require(_types(steps) in (["Metaspace"], ["WhitespaceSplit", "Metaspace"]), _describe(steps))
    step = steps[-1]
    require(step["replacement"] == METASPACE, "this sign for a space")
    plan.prefix = _SCHEMES[step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"]
    plan.has_markers, plan.drops_whitespace = True, len(steps) == 2
    plan.splits_at_spaces = step.get("split") is not False
    require(not plan.drops_whitespace or (plan.splits_at_spaces and plan.prefix is Prefix.IF_MISSING), _describe(steps))
    # tokenizers 0.2x tells the first part by its place before normalizing, and 1.x by its place after.
    is_normalized = plan.normalizer or plan.tidying
    require(not (plan.prefix is Prefix.IF_FIRST_AND_MISSING and is_normalized), "a first-only prefix after normalizing")


def _read_byte_level(plan: Plan, steps: list[Json]) -> None:
    *before, last = steps
    require(last.get("type") == "ByteLevel" and not plan.has_markers, _describe(steps))
    require(not plan.model.get("byte_fallback"), "byte-level BPE with byte fallback")
    require(not (before and last.get("add_prefix_space")), "a space before each word")
    plan.prefix = Prefix.IF_MISSING if last.get("add_prefix_space") else Prefix.NEVER
    if last.get("use_regex", True):
        plan.digits_alone = before == [hf_json.DIGITS]
        require(plan.digits_alone or not before, _describe(steps))
        plan.splitter = last | {"add_prefix_space": False}
        return
    require(_types(before) == ["Split"], _describe(steps))
    split = before[0]
    plan.pattern, plan.splitter = split["pattern"].get("Regex"), {"type": "Sequence", "pretokenizers": steps}
    keeps_matches = (split["behavior"], split["invert"]) in (("Isolated", False), ("Removed", True))
    require(plan.pattern in MOST_DIGITS and keeps_matches, "this pattern for splitting")
