"""A tokenizer.json as plain data: ways to look into one, and short expressions for its steps. It imports no library."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

Json = dict[str, Any]

METASPACE = "▁"
NFC, NFKD, LOWERCASE, STRIP_ACCENTS = ({"type": name} for name in ("NFC", "NFKD", "Lowercase", "StripAccents"))
STRIP_RIGHT = {"type": "Strip", "strip_left": False, "strip_right": True}
CHARSMAP = {"type": "Precompiled"}  # Stands for the vocabulary's own, and is left out if it has none.
MARK_SPACES: Json = {"type": "Replace", "pattern": {"String": " "}, "content": METASPACE}
WHITESPACE_SPLIT = {"type": "WhitespaceSplit"}
BERT_SPLIT = {"type": "BertPreTokenizer"}
DIGITS = {"type": "Digits", "individual_digits": True}
PUNCTUATION = {"type": "Punctuation", "behavior": "Isolated"}
WORD_PIECES = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}  # The settings of BERT's model.

# The patterns by which well-known models cut text into words.
_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN2 = rf"(?i:{_CONTRACTIONS})|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
QWEN3_5 = QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
LLAMA3 = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
CLIP = rf"<\|startoftext\|>|<\|endoftext\|>|{_CONTRACTIONS}|[\p{{L}}]+|[\p{{N}}]|[^\s\p{{L}}\p{{N}}]+"
GPT2 = rf"{_CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
O200K = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+(?i:{_CONTRACTIONS})?|{_LEAD}{_UPPER}+{_LOWER}*(?i:{_CONTRACTIONS})?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
TEKKEN = O200K.replace(f"(?i:{_CONTRACTIONS})?", "").replace("{1,3}", "")
# By the names that users give. A kernel takes each.
SPLIT_PATTERNS = {"gpt2": GPT2, "cl100k": LLAMA3, "llama3": LLAMA3, "qwen2": QWEN2, "o200k": O200K, "tekken": TEKKEN}

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
# A visible byte stands for itself. The others take the characters from U+0100 on, so a space is Ġ.
BYTE_CHARS = {byte: chr(byte) for byte in _VISIBLE} | {byte: chr(256 + i) for i, byte in enumerate(_INVISIBLE)}
BYTE_LETTERS = "".join(BYTE_CHARS[byte] for byte in range(256))  # The same, in the order of the bytes.


def steps_in(step: Json | None) -> list[Json]:
    """A normalizer, pre-tokenizer or post-processor as a flat list."""
    if step and step.get("type") == "Sequence":
        inner = step.get("normalizers") or step.get("pretokenizers") or step.get("processors") or []
        return [each for part in inner for each in steps_in(part)]
    return [step] if step else []


def charsmap_step(definition: Json) -> Json | None:
    """SentencePiece's table of characters. It is too large for a manifest, so corrections only name its place."""
    return next((step for step in steps_in(definition.get("normalizer")) if step.get("type") == "Precompiled"), None)


def byte_level_steps(definition: Json) -> list[Json]:
    return [step for step in steps_in(definition.get("pre_tokenizer")) if step.get("type") == "ByteLevel"]


def has_several_splitters(definition: Json) -> bool:
    return len(steps_in(definition.get("pre_tokenizer"))) > 1


def is_byte_level(definition: Json) -> bool:
    parts = (definition.get(key) for key in ("normalizer", "pre_tokenizer", "post_processor", "decoder"))
    return any(step.get("type") == "ByteLevel" for part in parts for step in steps_in(part))


def model_type_of(definition: Json) -> str:
    """Such as BPE or Unigram. Older files do not state it, so then the vocabulary's form tells."""
    model = definition["model"]
    unstated = "Unigram" if isinstance(model["vocab"], list) else "BPE" if "merges" in model else "WordPiece"
    return model.get("type") or unstated


def numbered_pieces(definition: Json) -> Iterable[tuple[str, int]]:
    """The model's pieces with their ids, without the added tokens. Unigram has a list where the others have a dict."""
    vocab = definition["model"]["vocab"]
    return vocab.items() if isinstance(vocab, dict) else ((piece, number) for number, (piece, _) in enumerate(vocab))


def ids_by_piece(definition: Json) -> dict[str, int]:
    vocab = definition["model"]["vocab"]
    return vocab if isinstance(vocab, dict) else dict(numbered_pieces(definition))


def highest_id(definition: Json) -> int:
    """Of the model's pieces and the added tokens. It is -1 if there are none."""
    vocab = definition["model"]["vocab"]
    own = vocab.values() if isinstance(vocab, dict) else [len(vocab) - 1]
    return max([*own, *(token["id"] for token in definition.get("added_tokens") or [])], default=-1)


def can_overlap(some: Collection[str], others: Collection[str]) -> bool:
    """Whether a token of `some` and one of `others` can compete for the same characters of a text."""
    return bool(some and others) and (_can_start_inside(some, others) or _can_start_inside(others, some))


def _can_start_inside(inner: Collection[str], outer: Collection[str]) -> bool:
    whole, beginnings = tuple(inner), {token[:end] for token in inner for end in range(1, len(token))}
    firsts = {token[:1] for token in inner}
    endings = {token[start:] for token in outer for start, first in enumerate(token) if first in firsts}
    return any(ending in beginnings or ending.startswith(whole) for ending in endings)


# The parts from which a tokenizer.json is written.


def tokenizer(model: Json, added_tokens: Iterable[Json] = (), **steps: Json | None) -> Json:
    """A whole tokenizer.json. `steps` are its normalizer, pre_tokenizer, post_processor and decoder."""
    unset = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor", "decoder"))
    return {"version": "1.0", "added_tokens": list(added_tokens), **unset, **steps, "model": model}


def added_token(content: str, number: int, special: bool = True) -> Json:
    """An entry for the `added_tokens` of a tokenizer.json."""
    switches = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special, "special": special}
    return {"id": number, "content": content, **switches}


def joined(key: str, steps: list[Json]) -> Json | None:
    """One step, a sequence of them, or None. `key` is "normalizers", "pretokenizers" or "decoders"."""
    return {"type": "Sequence", key: steps} if len(steps) > 1 else next(iter(steps), None)


def replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def substitute(pattern: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": new}


def split(pattern: str, behavior: str = "Isolated", invert: bool = False) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


def byte_level(add_prefix_space: bool | None, use_regex: bool = True) -> Json:
    switches = {"add_prefix_space": bool(add_prefix_space), "trim_offsets": True, "use_regex": use_regex}
    return {"type": "ByteLevel", **switches}


def splitter_for(pattern: str) -> Json:
    """The pre-tokenizer of a byte-level BPE that cuts text by this regular expression."""
    if pattern == GPT2:
        return byte_level(False)
    return {"type": "Sequence", "pretokenizers": [split(pattern), byte_level(False, use_regex=False)]}


def metaspace(prepend_scheme: str = "always", split: bool = True) -> Json:
    return {"type": "Metaspace", "replacement": METASPACE, "prepend_scheme": prepend_scheme, "split": split}


def bert_normalizer(settings: Json) -> Json:
    """`settings` have the names of a tokenizer_config.json."""
    lowercase, chinese = (bool(settings.get(key, True)) for key in ("do_lower_case", "tokenize_chinese_chars"))
    switches = {"handle_chinese_chars": chinese, "strip_accents": settings.get("strip_accents"), "lowercase": lowercase}
    return {"type": "BertNormalizer", "clean_text": True, **switches}


def piece_decoders(strips_space: bool) -> list[Json]:
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if strips_space else []
    return [replace(METASPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]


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
