"""Builds the tokenizer that transformers would, and gives it as corrections to the draft.

The corrections count in the tokenizer's hash, and one rule can be spelt in many ways. So they hold only the differences
that can change an id. A configuration that is merely spelt anew, as when a model is saved again, then keeps its hash.
Otherwise every scheduled job on that model would be refused for a tokenizer that gives the same ids.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from tokcore.encoders import hf_json
from tokcore.encoders.engine import Corrections, UncorrectedTokenizer
from tokcore.encoders.hf_json import CHARSMAP, Json, can_overlap, charsmap_step, joined, steps_in
from tokcore.encoders.model_config import ROLES, ModelConfig, named_tokens, spelling, unnamed_tokens
from tokcore.encoders.model_config.classes import CannotFollow, Rules, TokenizerClass, bos_and_eos

_NO_MARKERS = ([("A", 0)], [("A", 0), ("B", 1)])
_FOR_UNKNOWN_TEXT = ("unk_token", "fuse_unk")
_SWITCHES = ("single_word", "lstrip", "rstrip", "normalized", "special")
_MARKER_SWITCHES = {"add_bos_token", "add_eos_token"}


def build_tokenizer(
    draft: UncorrectedTokenizer, kind: TokenizerClass, config: ModelConfig, given: Json, is_json: bool
) -> tuple[Corrections, dict[str, str]]:
    """The corrections, and the special tokens by role.

    `given` are the class's arguments. `is_json` says whether the draft is the model's own tokenizer.json.
    """
    old = draft.definition
    pieces, vocab = old["model"]["vocab"], hf_json.ids_by_piece(old)
    if is_json:
        given = {key: value for key, value in given.items() if key not in _MARKER_SWITCHES}
        given = {"pad_token": (old.get("padding") or {}).get("pad_token")} | given
    rules = kind.rules and kind.rules(given | {"vocab": pieces, "has_charsmap": bool(charsmap_step(old))})
    if rules and rules.unnamed_tokens is not None:
        given = given | {"additional_special_tokens": rules.unnamed_tokens}

    added, own_tokens = _AddedTokens(vocab, len(pieces)), old.get("added_tokens") or []
    rebuilding = None if is_json and kind.keeps_json else rules
    if not rebuilding:
        for token in own_tokens:
            added.add(token)
    _add_configured(added, stated_tokens(config, own_tokens if is_json else []), given, kind)

    new = (_by_rules(old, rebuilding) if rebuilding else old) | {"added_tokens": list(added.by_spelling.values())}
    files_state_markers = old.get("post_processor") if is_json else _MARKER_SWITCHES & given.keys()
    if rules and rules.layouts and not (rules.layouts_give_way and files_state_markers):
        new["post_processor"] = _markers(rules.layouts, given, kind, added)
    elif (rules and not is_json) or _MARKER_SWITCHES & given.keys():
        new["post_processor"] = _markers(bos_and_eos(given), given, kind, added)
    named = {role: spelling(token) or "" for role, token in named_tokens(given).items()}
    ids = _changed_ids(draft, vocab, named, added)
    return _corrections_between(old, new, vocab, ids), named


def _by_rules(old: Json, rules: Rules) -> Json:
    normalizers = [step for step in rules.normalizers if step != CHARSMAP or charsmap_step(old)]
    return old | {
        "model": old["model"] | rules.model,
        "normalizer": joined("normalizers", normalizers),
        "pre_tokenizer": joined("pretokenizers", list(rules.pre_tokenizers)),
        "decoder": joined("decoders", list(rules.decoders)) or old.get("decoder"),
    }


# The added tokens, with the ids and switches that transformers gives them.


class _AddedTokens:
    """As in tokenizers, a token outside the vocabulary takes the next free id, whatever id a file gives it."""

    def __init__(self, vocab: Mapping[str, int], size: int) -> None:
        self._vocab, self._next_id = vocab, size
        self.by_spelling: dict[str, Json] = {}

    def id_of(self, token: str | None) -> int | None:
        return self.by_spelling[token]["id"] if token in self.by_spelling else self._vocab.get(token or "")

    def add(self, token: Json) -> None:
        if content := token["content"]:
            number = self.id_of(content)
            number = self._next_id if number is None else number
            self._next_id = max(self._next_id, number + 1)
            self.by_spelling[content] = {"id": number, **_in_full(token)}


def stated_tokens(config: ModelConfig, in_json: Iterable[Json]) -> dict[int, Json]:
    """The added tokens that the files list, by id. The two older files count only without added_tokens_decoder."""
    if "added_tokens_decoder" in config.tokenizer:
        return {int(number): token for number, token in config.tokenizer["added_tokens_decoder"].items()}
    arguments = config.arguments()
    special = {*map(spelling, [*map(arguments.get, ROLES), *(arguments.get("extra_special_tokens") or [])])}
    older = {
        number: {"content": token, "special": token in special, "normalized": token not in special}
        for token, number in config.added_ids.items()
    }
    return older | {token["id"]: token for token in in_json}


def _add_configured(added: _AddedTokens, stated: Mapping[int, Json], arguments: Json, kind: TokenizerClass) -> None:
    """Adds the stated tokens, and then those special tokens that are not among them."""
    named, unnamed = named_tokens(arguments), unnamed_tokens(arguments)
    if kind.mask_takes_space and isinstance(named.get("mask_token"), str):
        named["mask_token"] = {"content": named["mask_token"], "lstrip": True}
    if arguments.get("stated_are_raw"):  # For a .model with no class that puts a space before each text.
        stated = {number: token | {"normalized": False} for number, token in stated.items()}
    with_a_role = {*map(spelling, named.values())}
    present = [_in_full(token) for token in added.by_spelling.values()]
    unchanged = {tuple(token.values()) for token in present}
    new = [stated[number] for number in sorted(stated) if tuple(_in_full(stated[number]).values()) not in unchanged]
    known = {token["content"] for token in (*present, *new)}
    new += [_as_dict(token) for token in (*named.values(), *unnamed) if spelling(token) not in known]
    for token in new:
        added.add(token | {"special": True} if token["content"] in with_a_role else token)
    listed = {token["content"]: token for token in stated.values()}
    if kind.resets == "all":
        for token in (*named.values(), *unnamed):
            added.add(_as_dict(spelling(token)))
    elif kind.resets == "unstated":
        for each in (*(listed.get(spelling(token), token) for token in named.values()), *unnamed):
            added.add(_as_dict(each) | {"special": True})


def _as_dict(token: Any) -> Json:
    return token if isinstance(token, dict) else {"content": token, "special": True}


def _in_full(token: Json) -> Json:
    usual = {"normalized": not token.get("special")}
    return {"content": token["content"], **{key: bool(token.get(key, usual.get(key))) for key in _SWITCHES}}


def _markers(layouts: tuple[str, str], given: Json, kind: TokenizerClass, added: _AddedTokens) -> Json:
    """The post-processor for the layouts of a text and of a pair."""

    def token_of(word: str) -> tuple[str, int]:
        if word.startswith("<"):
            key, token = "a marker", word
        elif word == "src_lang":
            key, token = word, given[word] or kind.defaults[word]
        else:
            key, token = f"{word}_token", spelling(given.get(f"{word}_token")) or ""
        if (number := added.id_of(token)) is None:
            raise CannotFollow(f"{key}, since {token!r} is not in the vocabulary")
        return token, number

    return hf_json.template(*layouts, token_of)


# Which differences between two definitions can change an id.


def _corrections_between(old: Json, new: Json, vocab: Mapping[str, int], ids: dict[str, int | None]) -> Corrections:
    """What must change in `old` for it to give the ids of `new`. Both have the same vocabulary."""
    meanings = {"normalizer": _normalizers, "pre_tokenizer": _splitters, "post_processor": _layouts}
    steps = {key: new.get(key) for key, meaning in meanings.items() if meaning(old) != meaning(new)}
    before, after = _model_settings(old, vocab), _model_settings(new, vocab)
    model = {key: value for key, value in new["model"].items() if before.get(key) != after.get(key)}
    if (model or steps.keys() - {"post_processor"}) and new.get("decoder") != old.get("decoder"):
        steps["decoder"] = new.get("decoder")
    return Corrections(steps, model, *_changed_tokens(old, new), ids)


def _changed_ids(
    draft: UncorrectedTokenizer, vocab: Json, named: dict[str, str], added: _AddedTokens
) -> dict[str, int | None]:
    """The EOS and pad ids, where they differ from the draft's.

    An id in config.json is often left over from another model, so it counts only if it is a special token's.
    """
    old_ids = {token["content"]: token["id"] for token in draft.definition.get("added_tokens") or []}
    size = 1 + max([*old_ids.values(), *vocab.values()], default=-1)
    special = {token["id"] for token in added.by_spelling.values() if token["special"]}
    changed = {}
    for role in ("eos", "pad"):
        token, number = draft.settings.get(f"{role}_token"), draft.settings.get(f"{role}_token_id")
        old = old_ids.get(token, vocab.get(token or "", number if number in range(size) else None))
        new = added.id_of(named.get(f"{role}_token"))
        if new is None and old in special:
            new = old
        if new != old:
            changed[role] = new
    return changed


def _changed_tokens(old: Json, new: Json) -> tuple[dict[str, Json | None], dict[str, Json | None]]:
    """The changes that bear on any text, and those that do only when special tokens are parsed."""
    before, after = ({token["content"]: token for token in each.get("added_tokens") or []} for each in (old, new))
    idle = {"normalized": None} if not any(map(_normalizing_counts, (old, new))) else {}
    changed = [each for each in before | after if before.get(each, {}) | idle != after.get(each, {}) | idle]
    plain = {token["content"] for token in (*before.values(), *after.values()) if not token.get("special")}
    # Unigram and word-level models would find a special token among their own pieces.
    is_piece_too = "merges" not in new["model"] and "max_input_chars_per_word" not in new["model"]
    # A special token that is not parsed still hides a plain one that overlaps it.
    all_count = can_overlap([each for each in changed if each not in plain], plain)
    always: dict[str, Json | None] = {}
    if_parsed: dict[str, Json | None] = {}
    for each in changed:
        counts = all_count or each in plain or (is_piece_too and (each in before) != (each in after))
        (always if counts else if_parsed)[each] = after.get(each)
    return always, if_parsed


def _normalizing_counts(definition: Json) -> bool:
    """Whether it can matter that an added token is looked for before normalizing or after."""
    tokens = definition.get("added_tokens") or []
    normalized = {token["content"] for token in tokens if token.get("normalized")}
    return bool(_normalizers(definition)) or can_overlap(
        normalized, {token["content"] for token in tokens} - normalized
    )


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
    if _normalizers(definition)[-1:] == [hf_json.MARK_SPACES]:  # Gemma then splits at spaces, of which none is left.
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
    """The model's settings, without those that are unset or that no text can bring into play."""
    model = definition["model"]
    idle = ["type", "vocab", "merges", "dropout"]
    if "merges" in model:
        if hf_json.byte_level_steps(definition) and all(char in vocab for char in hf_json.BYTE_LETTERS):
            idle += [*_FOR_UNKNOWN_TEXT, "byte_fallback"]
        elif model.get("byte_fallback") and all(f"<0x{byte:02X}>" in vocab for byte in range(256)):
            idle += _FOR_UNKNOWN_TEXT
    unset = (None, False, "")
    return {key: value for key, value in model.items() if key not in idle and (key == "unk_id" or value not in unset)}
