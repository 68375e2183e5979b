"""Builds the tokenizer that transformers would, from a draft, a class and the model's configuration."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tokcore.encoders.engine import Corrections, Json, UncorrectedTokenizer, charsmap_step, steps_in
from tokcore.encoders.hf import steps
from tokcore.encoders.model_config.classes import CannotFollow, Rules, TokenizerClass, bos_and_eos
from tokcore.encoders.model_config.comparing import corrections_between
from tokcore.encoders.model_config.config import ROLES, ModelConfig, named_tokens, spelling, unnamed_tokens

# The added tokens of a configured tokenizer, with the ids and switches that transformers gives them.

_SWITCHES = ("single_word", "lstrip", "rstrip", "normalized", "special")


class AddedTokens:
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
    """By id. The two older files count only if tokenizer_config.json does not list the tokens itself."""
    if "added_tokens_decoder" in config.tokenizer:
        return {int(number): token for number, token in config.tokenizer["added_tokens_decoder"].items()}
    arguments = config.arguments()
    special = {*map(spelling, [*map(arguments.get, ROLES), *(arguments.get("extra_special_tokens") or [])])}
    older = {
        number: {"content": token, "special": token in special, "normalized": token not in special}
        for token, number in config.added_ids.items()
    }
    return older | {token["id"]: token for token in in_json}


def add_configured(added: AddedTokens, stated: Mapping[int, Json], arguments: Json, kind: TokenizerClass) -> None:
    """Adds the stated tokens, and then those special tokens that are not among them."""
    named, unnamed = named_tokens(arguments), unnamed_tokens(arguments)
    if kind.mask_takes_space and isinstance(named.get("mask_token"), str):
        named["mask_token"] = {"content": named["mask_token"], "lstrip": True}
    if arguments.get("stated_are_raw"):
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


_MARKER_SWITCHES = {"add_bos_token", "add_eos_token"}


class Built(NamedTuple):
    corrections: Corrections
    special_tokens: dict[str, str]  # By role.


def build_tokenizer(
    draft: UncorrectedTokenizer, kind: TokenizerClass, config: ModelConfig, given: Json, is_json: bool
) -> Built:
    """`given` are the class's arguments. `is_json` says whether the draft is the model's own tokenizer.json."""
    old = draft.definition
    pieces = old["model"]["vocab"]
    vocab = pieces if isinstance(pieces, dict) else {piece: number for number, (piece, _) in enumerate(pieces)}
    if is_json:
        given = {key: value for key, value in given.items() if key not in _MARKER_SWITCHES}
        given = {"pad_token": (old.get("padding") or {}).get("pad_token")} | given
    rules = kind.rules and kind.rules(given | {"vocab": pieces, "has_charsmap": bool(charsmap_step(old))})
    if rules and rules.unnamed_tokens is not None:
        given = given | {"additional_special_tokens": rules.unnamed_tokens}

    added, own_tokens = AddedTokens(vocab, len(pieces)), old.get("added_tokens") or []
    rebuilding = None if is_json and kind.keeps_json else rules
    for token in [] if rebuilding else own_tokens:
        added.add(token)
    add_configured(added, stated_tokens(config, own_tokens if is_json else []), given, kind)

    new = (_by_rules(old, rebuilding) if rebuilding else old) | {"added_tokens": list(added.by_spelling.values())}
    files_state_markers = old.get("post_processor") if is_json else _MARKER_SWITCHES & given.keys()
    if rules and rules.layouts and not (rules.layouts_give_way and files_state_markers):
        new["post_processor"] = _markers(rules.layouts, given, kind, added)
    elif (rules and not is_json) or _MARKER_SWITCHES & given.keys():
        new["post_processor"] = _markers(bos_and_eos(given), given, kind, added)
    named = {role: spelling(token) or "" for role, token in named_tokens(given).items()}
    ids = _changed_ids(draft, vocab, named, added)
    return Built(corrections_between(old, new, vocab, ids), named)


def model_type_of(definition: Json) -> str:
    """Older files do not state it."""
    model = definition["model"]
    unstated = "Unigram" if isinstance(model["vocab"], list) else "BPE" if "merges" in model else "WordPiece"
    return model.get("type", unstated)


def is_byte_level(definition: Json) -> bool:
    parts = (definition.get(key) for key in ("normalizer", "pre_tokenizer", "post_processor", "decoder"))
    return any(step.get("type") == "ByteLevel" for part in parts for step in steps_in(part))


def _by_rules(old: Json, rules: Rules) -> Json:
    normalizers = [step for step in rules.normalizers if step != steps.CHARSMAP or charsmap_step(old)]
    return old | {
        "model": old["model"] | rules.model,
        "normalizer": steps.joined("normalizers", normalizers),
        "pre_tokenizer": steps.joined("pretokenizers", list(rules.pre_tokenizers)),
        "decoder": steps.joined("decoders", list(rules.decoders)) or old.get("decoder"),
    }


def _markers(layouts: tuple[str, str], given: Json, kind: TokenizerClass, added: AddedTokens) -> Json:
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

    return steps.template(*layouts, token_of)


def _changed_ids(
    draft: UncorrectedTokenizer, vocab: Json, named: dict[str, str], added: AddedTokens
) -> dict[str, int | None]:
    """An id in config.json is often left over from another model, so it counts only if it is a special token's."""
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
