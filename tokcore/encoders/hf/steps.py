"""The steps of a tokenizer.json, as short expressions."""

from collections.abc import Callable, Collection

from tokcore.encoders.engine import Json

SPACE = "▁"
NFC, NFKD, LOWERCASE, STRIP_ACCENTS = ({"type": name} for name in ("NFC", "NFKD", "Lowercase", "StripAccents"))
STRIP_RIGHT = {"type": "Strip", "strip_left": False, "strip_right": True}
CHARSMAP = {"type": "Precompiled"}  # Stands for the vocabulary's own, and is left out if it has none.
WHITESPACE_SPLIT = {"type": "WhitespaceSplit"}
BERT_SPLIT = {"type": "BertPreTokenizer"}
DIGITS = {"type": "Digits", "individual_digits": True}
PUNCTUATION = {"type": "Punctuation", "behavior": "Isolated"}


def joined(key: str, steps: list[Json]) -> Json | None:
    """`key` is "normalizers", "pretokenizers" or "decoders"."""
    return {"type": "Sequence", key: steps} if len(steps) > 1 else next(iter(steps), None)


def replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def substitute(pattern: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": new}


def split(pattern: str, behavior: str = "Isolated", invert: bool = False) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


def byte_level(add_prefix_space: bool | None, use_regex: bool = True) -> Json:
    return {
        "type": "ByteLevel",
        "add_prefix_space": bool(add_prefix_space),
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def metaspace(prepend_scheme: str = "always", split: bool = True) -> Json:
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": prepend_scheme, "split": split}


def bert_normalizer(lowercase: bool, strip_accents: bool | None = None, chinese: bool = True) -> Json:
    switches = {"handle_chinese_chars": chinese, "strip_accents": strip_accents, "lowercase": lowercase}
    return {"type": "BertNormalizer", "clean_text": True, **switches}


def piece_decoders(strips_space: bool) -> list[Json]:
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if strips_space else []
    return [replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]


def template(single: str, pair: str, token_of: Callable[[str], tuple[str, int]]) -> Json:
    """From layouts such as "cls A sep B:1 sep:1". A number after a colon is a token type."""
    tokens = {}

    def item(word: str) -> Json:
        name, _, kind = word.partition(":")
        if name in ("A", "B"):
            return {"Sequence": {"id": name, "type_id": int(kind or 0)}}
        spelling, number = token_of(name)
        tokens[spelling] = {"id": spelling, "ids": [number], "tokens": [spelling]}
        return {"SpecialToken": {"id": spelling, "type_id": int(kind or 0)}}

    layouts = {"single": [*map(item, single.split())], "pair": [*map(item, pair.split())]}
    return {"type": "TemplateProcessing", **layouts, "special_tokens": tokens}


# Whether added tokens can compete for the same characters of a text.


def can_overlap(some: Collection[str], others: Collection[str]) -> bool:
    return bool(some and others) and (_can_start_inside(some, others) or _can_start_inside(others, some))


def _can_start_inside(inner: Collection[str], outer: Collection[str]) -> bool:
    whole, beginnings = tuple(inner), {token[:end] for token in inner for end in range(1, len(token))}
    firsts = {token[:1] for token in inner}
    endings = {token[start:] for token in outer for start, first in enumerate(token) if first in firsts}
    return any(ending in beginnings or ending.startswith(whole) for ending in endings)


# The patterns by which well-known models cut text into words.

_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

QWEN2 = rf"(?i:{_CONTRACTIONS})|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
QWEN3_5 = QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
LLAMA3 = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
CLIP = rf"<\|startoftext\|>|<\|endoftext\|>|{_CONTRACTIONS}|[\p{{L}}]+|[\p{{N}}]|[^\s\p{{L}}\p{{N}}]+"
