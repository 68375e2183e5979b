"""Reads and checks tiktoken's rank files and Mistral's tekken.json, as a tokenizer.json that gives the same ids."""

import hashlib
from binascii import a2b_base64
from codecs import BOM_UTF8, charmap_decode
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from numpy import ndarray

from tokcore.core.errors import UsageError, cause_of
from tokcore.core.jit import inlined, kernel, u
from tokcore.core.options import Count
from tokcore.core.ragged import Ragged
from tokcore.encoders import hf_json
from tokcore.encoders.engine import EngineSource, UncorrectedTokenizer
from tokcore.encoders.hf_json import SPLIT_PATTERNS, Json
from tokcore.encoders.kernels.trie import ROOT, build_trie, longest_match

_LETTERS: Any = hf_json.BYTE_LETTERS  # A string is the fastest table to decode by.
_LONGEST_TOKEN = 1024  # Bytes. Finding a token's halves takes the square of its length.
_MOST_IDS = 1 << 24
_NO_TOKEN = 1 << 40  # In place of a rank.
_TEST_TEXT = "It's 12345, camelCase_x.\r\n\n\t  é 中文 \U0001f469  "


class _Encoding(NamedTuple):
    """What goes with a list of ranks."""

    pattern: str  # A name in SPLIT_PATTERNS, or a regular expression.
    special_ids: Mapping[str, int]
    roles: Mapping[str, str] = {}  # Such as "eos_token".


def _numbered(first: int, names: Iterable[str]) -> dict[str, int]:
    return {f"<|{name}|>": number for number, name in enumerate(names, first)}


def _reserved(start: int, stop: int, kind: str = "") -> list[str]:
    return [f"{kind}reserved_special_token_{number}" for number in range(start, stop)]


_FIM = ("fim_prefix", "fim_middle", "fim_suffix")
_LLAMA3 = [
    *("begin_of_text", "end_of_text", *_reserved(0, 2), "finetune_right_pad_id", "step_id", "start_header_id"),
    *("end_header_id", "eom_id", "eot_id", "python_tag", "image", *_reserved(2, 246)),
]
_LLAMA4 = [
    *("begin_of_text", "end_of_text", *_FIM, "header_start", "header_end", "eom", "eot", "step"),
    *(*_reserved(0, 6, "text_post_train_"), "python_start", "python_end", "finetune_right_pad"),
    *(*_reserved(8, 69, "text_post_train_"), "image_start", "image_end", *_reserved(0, 2, "vision_")),
    *("tile_x_separator", "tile_y_separator", *_reserved(2, 6, "vision_"), "image", *_reserved(6, 7, "vision_")),
    *("patch", *_reserved(7, 1048, "vision_"), *_reserved(0, 8, "reasoning_")),
    *("reasoning_thinking_start", "reasoning_thinking_end", *_reserved(0, 904)),
]
_OPENAI = {"eos_token": "<|endoftext|>"}
_META = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
_GPT2 = _Encoding("gpt2", {"<|endoftext|>": 50256}, _OPENAI)

# By SHA-256, as tiktoken 0.14 and llama-models 0.3 define them: r50k, p50k, cl100k, o200k, Llama 3 and Llama 4.
_PUBLISHED = {
    "306cd27f03c1a714eca7108e03d66b7dc042abe8c258b44c199a7ed9838dd930": _GPT2,
    "94b5ca7dff4d00767bc256fdd1b27e5b17361d7b8a5f968547f9f23eb70d2069": _GPT2,
    "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7": _Encoding(
        "cl100k", _numbered(100257, ["endoftext", *_FIM]) | {"<|endofprompt|>": 100276}, _OPENAI
    ),
    "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d": _Encoding(
        "o200k", {"<|endoftext|>": 199999, "<|endofprompt|>": 200018}, _OPENAI
    ),
    "82e9d31979e92ab929cd544440f129d9ecd797b69e327f80f17e1c50d5551b55": _Encoding(
        "llama3", _numbered(128000, _LLAMA3), _META | {"pad_token": "<|finetune_right_pad_id|>"}
    ),
    "d0bdbaf59b0762c8c807617e2d8ea51420eb1b1de266df2495be755c8e0ed6ed": _Encoding(
        "o200k", _numbered(200000, _LLAMA4), _META | {"pad_token": "<|finetune_right_pad|>"}
    ),
}

_MISTRAL = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
_UNLISTED = (  # The special tokens of a tekken.json that is too old to list them.
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


def named_tokens(source: EngineSource) -> Mapping[str, str]:
    """The tokens with a role, such as "eos_token", without loading the vocabulary."""
    if "tekken.json" in source.files:
        return _MISTRAL
    known = _published(_lines_of(source))
    return known.roles if known else {}


def _lines_of(source: EngineSource) -> list[bytes]:
    return source.files["*.tiktoken"].data.removeprefix(BOM_UTF8).rstrip().splitlines()


def _published(lines: list[bytes]) -> _Encoding | None:
    return _PUBLISHED.get(hashlib.sha256(b"\n".join(lines) + b"\n").hexdigest())


def draft_tiktoken(source: EngineSource) -> UncorrectedTokenizer:
    name, lines = source.files["*.tiktoken"].name, _lines_of(source)
    ranks, last = dict[bytes, int](), -1
    for number, line in enumerate(lines, 1):
        if not line:
            continue
        try:
            spelt, digits = line.split()
            token, rank = a2b_base64(spelt, strict_mode=True), int(digits)
            if token in ranks or not last < rank < _MOST_IDS:
                raise ValueError
        except ValueError:
            raise UsageError(
                f"{name}, line {number}: not a new token in base64 and a rank above the last. The file is cut short "
                "or damaged. Fetch or save it again."
            ) from None
        ranks[token] = last = rank
    known, pattern = _published(lines), source.settings.get("pattern")
    if not known and not pattern:
        raise UsageError(
            f"{name} is a tiktoken file, but none of the published ones that tokcore knows. If it should be one, it is "
            f"altered or is cut short at line {len(lines)}: fetch it again. Otherwise give --rank-pattern, as a "
            f"regular expression or one of {', '.join(SPLIT_PATTERNS)}, and any --rank-special-tokens."
        )
    encoding = known or _Encoding("", {})
    added = source.settings.get("special_tokens", ())
    if len({*encoding.special_ids, *added}) < len(encoding.special_ids) + len(added):
        raise UsageError(f"--rank-special-tokens repeats a token, or has one that {name} has already. Leave it out.")
    first = max([last, *encoding.special_ids.values()]) + 1
    special_ids = {**encoding.special_ids, **{token: number for number, token in enumerate(added, first)}}
    return _draft(name, ranks, _Encoding(pattern or encoding.pattern, special_ids, encoding.roles))


class _TekkenConfig(msgspec.Struct):
    pattern: str
    default_vocab_size: Count
    default_num_special_tokens: Count
    version: str


class _TekkenToken(msgspec.Struct, gc=False):
    rank: int
    token_bytes: bytes


class _TekkenSpecial(msgspec.Struct):
    rank: int
    token_str: str


class _Tekken(msgspec.Struct):
    config: _TekkenConfig
    vocab: list[_TekkenToken]
    special_tokens: list[_TekkenSpecial] | None = None


def draft_tekken(source: EngineSource) -> UncorrectedTokenizer:
    """The special tokens take the first ids, and as many ranks follow as the vocabulary's size allows."""
    name = source.files["tekken.json"].name
    try:
        file = source.files["tekken.json"].json(_Tekken)
        first, size = file.config.default_num_special_tokens, file.config.default_vocab_size
        ranks = {each.token_bytes: first + each.rank for each in file.vocab[: size - first]}
        if size > _MOST_IDS or not ranks or list(ranks.values()) != list(range(first, size)):
            raise ValueError(f"it does not have {size - first:,} different tokens in the order of rank")
        if file.special_tokens is not None:
            special_ids = {each.token_str: each.rank for each in file.special_tokens}
        elif int(file.config.version.removeprefix("v")) <= 7:
            special_ids = {token: number for number, token in enumerate(_UNLISTED)}
        else:
            raise ValueError("it lists no special tokens")
        special_ids |= {f"<SPECIAL_{number}>": number for number in range(len(special_ids), first)}
        if sorted(special_ids.values()) != list(range(first)) or "<s>" not in special_ids:
            raise ValueError(f"it does not have {first:,} different special tokens, with <s> among them")
    except ValueError as error:
        raise UsageError(f"{name} is cut short or is no tekken.json ({cause_of(error)}). Fetch it again.") from None
    return _draft(name, ranks, _Encoding(file.config.pattern, special_ids, _MISTRAL))


def _draft(name: str, ranks: dict[bytes, int], encoding: _Encoding) -> UncorrectedTokenizer:
    """`ranks` is in the order of rank."""
    tokens, special_ids = list(ranks), encoding.special_ids
    if missing := [byte for byte in range(256) if bytes([byte]) not in ranks]:
        raise UsageError(f"{name} is cut short: it has no token for the byte {missing[0]}. Fetch or save it again.")
    if b"" in ranks or max(map(len, tokens)) > _LONGEST_TOKEN:
        raise UsageError(f"{name} has a token that is empty or over {_LONGEST_TOKEN:,} bytes. Train it without those.")
    pieces = [charmap_decode(token, "strict", _LETTERS)[0] for token in tokens]
    vocab = dict(zip(pieces, ranks.values(), strict=True))
    if both := vocab.keys() & special_ids.keys():
        raise UsageError(f"{name} has {min(both)!r} as an ordinary token, so it cannot be special. Spell it otherwise.")
    vocab |= special_ids  # Or tokenizers would give them ids of its own choice.
    lefts, rights = (map(pieces.__getitem__, half) for half in _last_pairs(tokens).T.tolist())
    merges = list(zip(lefts, rights, strict=True))
    # tiktoken takes a whole word that is a token, even if no merge makes it.
    model = {"type": "BPE", "ignore_merges": len(merges) + 256 < len(tokens), "vocab": vocab, "merges": merges}
    bos = encoding.roles.get("bos_token")
    definition = hf_json.tokenizer(
        model,
        [hf_json.added_token(*each) for each in special_ids.items()],
        pre_tokenizer=_splitter(name, encoding.pattern, tokens),
        post_processor=hf_json.template("bos A", "bos A bos:1 B:1", lambda _: (bos, special_ids[bos])) if bos else None,
        decoder=hf_json.byte_level(False),
    )
    return UncorrectedTokenizer(definition, encoding.roles)


def _splitter(name: str, given: str, tokens: list[bytes]) -> Json:
    pattern = SPLIT_PATTERNS.get(given, given)
    # Unlike Llama 3's, this pattern keeps a text's last whitespace whole. That shows only in a token such as "\n ".
    if given == "cl100k" and any(t[-1] not in b"\r\n" and (b"\n" in t or b"\r" in t) for t in tokens):
        return hf_json.splitter_for(pattern.replace(r"|\s*[\r\n]+", r"|\s+\z|\s*[\r\n]+"))
    if pattern not in SPLIT_PATTERNS.values():
        _require_usable(name, pattern)
    return hf_json.splitter_for(pattern)


def _require_usable(name: str, pattern: str) -> None:
    import regex

    cure = f"Correct it, or give one of {', '.join(SPLIT_PATTERNS)}."
    try:
        matched = "".join(each[0] for each in regex.finditer(pattern, _TEST_TEXT))
    except regex.error as error:
        raise UsageError(f"The pattern for {name} is no regular expression ({error}). {cure}") from None
    if matched != _TEST_TEXT:
        raise UsageError(f"The pattern {pattern!r} for {name} does not match all of a text. {cure}")
    outside_classes = regex.sub(r"\\[pP]\{\w+\}|\\.|\[(?:\\.|[^]])*\]", "x", pattern)
    if found := regex.search(r"[$^]|\}\+", outside_classes):
        raise UsageError(
            f"The pattern for {name} has {found[0]}, which the tokenizers library reads otherwise than tiktoken. "
            rf"Write \A for ^, \z for $, and (?>x{{1,3}}) for x{{1,3}}+, or give one of {', '.join(SPLIT_PATTERNS)}."
        )


def _last_pairs(tokens: list[bytes]) -> ndarray:
    """The two halves of each token that merging reaches, as places in `tokens`, which is in the order of rank.

    tiktoken has no merges: it joins the neighbours whose bytes together have the lowest rank. Wherever a token comes
    about, nothing has crossed its edges, so its bytes have merged just as they do alone. Thus only one pair ever makes
    it: the last to be left when the token itself is encoded. With these pairs as merges, BPE gives tiktoken's ids.
    """
    spelt = Ragged.from_bytes(pa.array(tokens, pa.large_binary()))
    edges, joined = np.empty((2, int(spelt.lengths.max()) + 1), np.int64)
    halves = np.empty((len(tokens), 2), np.int64)
    count = _merge_each(spelt.values, spelt.offsets, build_trie(spelt, np.arange(len(tokens))), edges, joined, halves)
    return halves[:count]


@inlined
def _rank(trie: ndarray, text: ndarray, start: int, stop: int) -> int:
    rank, end = longest_match(trie, np.int64(ROOT), text, start, stop)
    return rank if end == stop else _NO_TOKEN


@kernel
def _merge_each(
    text: ndarray, offsets: ndarray, trie: ndarray, edges: ndarray, joined: ndarray, halves: ndarray
) -> int:
    """Part i of a token lies between `edges[i]` and the next. `joined[i]` is its rank together with the next part."""
    count = 0
    for token in range(len(offsets) - 1):
        start, parts = offsets[token], offsets[token + 1] - offsets[token]
        for at in range(parts + 1):
            edges[at] = start + at
            joined[at] = _rank(trie, text, start + at, start + at + 2) if at + 1 < parts else _NO_TOKEN
        while parts > 2:
            best = 0
            for at in range(parts - 1):
                best = at if joined[u(at)] < joined[u(best)] else best
            if joined[best] == _NO_TOKEN:
                break
            for at in range(best + 1, parts):
                edges[u(at)], joined[u(at)] = edges[u(at + 1)], joined[u(at + 1)]
            parts -= 1
            for at in range(max(best - 1, 0), min(best + 1, parts - 1)):
                joined[at] = _rank(trie, text, edges[at], edges[at + 2])
        if parts == 2:
            for side in range(2):
                halves[count, side] = _rank(trie, text, edges[side], edges[side + 1])
            count += 1
    return count
