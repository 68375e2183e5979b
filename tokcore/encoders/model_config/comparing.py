"""Tells which parts of two tokenizer.json definitions can give other ids. One rule has many spellings."""

from collections.abc import Mapping
from typing import Any

from tokcore.encoders.engine import Corrections, Json, steps_in
from tokcore.encoders.files import BYTE_CHARS
from tokcore.encoders.hf.steps import CHARSMAP, SPACE, can_overlap, replace

_NO_MARKERS = ([("A", 0)], [("A", 0), ("B", 1)])
_FOR_UNKNOWN_TEXT = ("unk_token", "fuse_unk")


def corrections_between(old: Json, new: Json, vocab: Mapping[str, int], ids: dict[str, int | None]) -> Corrections:
    """Both have the same vocabulary."""
    meanings = {"normalizer": _normalizers, "pre_tokenizer": _splitters, "post_processor": _layouts}
    steps = {key: new.get(key) for key, meaning in meanings.items() if meaning(old) != meaning(new)}
    before, after = _model_settings(old, vocab), _model_settings(new, vocab)
    model = {key: value for key, value in new["model"].items() if before.get(key) != after.get(key)}
    if (model or steps.keys() - {"post_processor"}) and new.get("decoder") != old.get("decoder"):
        steps["decoder"] = new.get("decoder")
    return Corrections(steps, model, *_changed_tokens(old, new), ids)


def _normalizers(definition: Json) -> list[Json]:
    def meaning(step: Json) -> Json:
        if step["type"] == "BertNormalizer" and step.get("strip_accents") is None:
            return step | {"strip_accents": step["lowercase"]}
        return CHARSMAP if step["type"] == "Precompiled" else step

    return [meaning(step) for step in steps_in(definition.get("normalizer"))]


def _splitters(definition: Json) -> list[Any]:
    def meaning(step: Json) -> Any:
        if step["type"] == "ByteLevel":
            return "ByteLevel", step["add_prefix_space"], step.get("use_regex", True)
        if step["type"] == "Metaspace":
            scheme = step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"
            return "Metaspace", step["replacement"], scheme, step.get("split", True)
        return step

    steps = steps_in(definition.get("pre_tokenizer"))
    if _normalizers(definition)[-1:] == [replace(" ", SPACE)]:  # Gemma then splits at the spaces that are left: none.
        steps = [step for step in steps if step.get("pattern") != {"String": " "}]
    return [meaning(step) for step in steps]


def _layouts(definition: Json) -> list[Any]:
    """For a text and for a pair, each part with its token type."""

    def meaning(step: Json) -> Any:
        if step["type"] == "TemplateProcessing":
            ids = {name: token["ids"] for name, token in step["special_tokens"].items()}
            return tuple(
                [
                    (ids[part["id"]] if kind == "SpecialToken" else part["id"], part["type_id"])
                    for item in step[key]
                    for kind, part in item.items()
                ]
                for key in ("single", "pair")
            )
        cls, sep = [step["cls"][1]], [step["sep"][1]]
        single = [(cls, 0), ("A", 0), (sep, 0)]
        second = [("B", 1), (sep, 1)] if step["type"] == "BertProcessing" else [(sep, 0), ("B", 0), (sep, 0)]
        return single, single + second

    layouts = [meaning(step) for step in steps_in(definition.get("post_processor")) if step["type"] != "ByteLevel"]
    return [layout for layout in layouts if layout != _NO_MARKERS]


def _model_settings(definition: Json, vocab: Mapping[str, int]) -> Json:
    model = definition["model"]
    idle = ["type", "vocab", "merges", "dropout"]
    if "merges" in model:
        is_byte_level = any(step["type"] == "ByteLevel" for step in steps_in(definition.get("pre_tokenizer")))
        if is_byte_level and all(char in vocab for char in BYTE_CHARS.values()):
            idle += [*_FOR_UNKNOWN_TEXT, "byte_fallback"]
        elif model.get("byte_fallback") and all(f"<0x{byte:02X}>" in vocab for byte in range(256)):
            idle += _FOR_UNKNOWN_TEXT
    unset = (None, False, "")
    return {key: value for key, value in model.items() if key not in idle and (key == "unk_id" or value not in unset)}


def _changed_tokens(old: Json, new: Json) -> tuple[dict[str, Json | None], dict[str, Json | None]]:
    """The changes that bear on any text, and those that do only when special tokens are parsed."""
    before, after = ({token["content"]: token for token in each.get("added_tokens") or []} for each in (old, new))
    idle = {"normalized": None} if not any(map(_normalizing_counts, (old, new))) else {}
    changed = [each for each in before | after if before.get(each, {}) | idle != after.get(each, {}) | idle]
    plain = {token["content"] for token in (*before.values(), *after.values()) if not token.get("special")}
    # These models would find a special token among their own pieces. One that is not parsed still hides a plain one.
    is_piece_too = "merges" not in new["model"] and "max_input_chars_per_word" not in new["model"]
    all_count = can_overlap([each for each in changed if each not in plain], plain)
    always: dict[str, Json | None] = {}
    if_parsed: dict[str, Json | None] = {}
    for each in changed:
        counts = all_count or each in plain or (is_piece_too and (each in before) != (each in after))
        (always if counts else if_parsed)[each] = after.get(each)
    return always, if_parsed


def _normalizing_counts(definition: Json) -> bool:
    tokens = definition.get("added_tokens") or []
    normalized = {token["content"] for token in tokens if token.get("normalized")}
    return bool(_normalizers(definition)) or can_overlap(
        normalized, {token["content"] for token in tokens} - normalized
    )
