"""Tokenizers and texts on which the kernels are compared with the reference, in the tests and in the long check."""

import io
import json
import random
import sys
from types import SimpleNamespace

import pyarrow as pa

from tests.support import BERT, GPT2, model
from tokcore.core.ragged import Ragged
from tokcore.encoders.hf_json import BYTE_CHARS, added_token
from tokcore.encoders.hf_reference import Reference

T5, XLMR, PYTHIA = "google-t5/t5-small", "FacebookAI/xlm-roberta-base", "EleutherAI/pythia-70m"
BERT_CASED, SMOL = "google-bert/bert-base-cased", "HuggingFaceTB/SmolLM2-135M-Instruct"
PUBLISHED = {"bert": BERT, "bert-cased": BERT_CASED, "t5": T5, "xlm-r": XLMR, "smollm2": SMOL, "pythia": PYTHIA}
PUBLISHED |= {"gpt2": GPT2}

# Letters, digits and marks of several scripts; what normalizers join, split or drop; and every kind of space.
FRAGMENTS = [
    *"aaeestSTdDmlLrv019.,!?-_#<>|'''",
    *"//`z{ʰ",
    *("the", "The", "ing", "'s", "'re", "'LL", "'ve", "##", "123456", "...", "====", "x" * 17, "ab" * 60),
    *(" ", " ", " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\r", "\t", "\x0b", "\x85", "\xa0", "\u2003", "\u3000"),
    *"▁▁\x00\x01\x1c\x7f\xad\u200b\u200d\ufeff\ufffd\ufe0f\ue000\U0010ffff\u0378",
    *"éÉßİıſKΣςǅﬁ½²Ⅷ٣™…\ufdfaÅ\u212b\u0344",
    *"\u0301\u0301\u0323\u0334\u0345\u05b0\u0600\u093c\u094d\u093e\u0915\u0e33\u0bc6\u0bbe\U0001d165\U0001d16d",
    *"中文、かｶﾞ\u3099한\u1100\u1161\u11a8я👩🇩🇪\U0001f3fb\U00020000\uf900",
]
CONTEXTS = [
    "{}",
    "a{}b",
    " {0}{0} 1{0}!{0}\n{0}",
    "'{0}  {0}'s",
    "e{0}\u0323 \u0301{0}\u0334",
    "ﬁ{0}\u1100{0}\u1161{0}²",
]

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_O200K = _TEKKEN.replace(r"|[^\r", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r").replace(
    r"|\p{N}|", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}|"
)


def sequence(members, *steps):
    return {"type": "Sequence", members: list(steps)}


def metaspace(scheme, split):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def _split_by(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return sequence("pretokenizers", split, _BYTE_LEVEL | {"use_regex": False})


# The steps of well-known tokenizers, to put before a model of our own.
BYTE_LEVEL_STEPS = {
    "like-gpt2": {"pre_tokenizer": _BYTE_LEVEL},
    "like-gpt2-with-prefix": {"pre_tokenizer": _BYTE_LEVEL | {"add_prefix_space": True}},
    "like-smollm2": {
        "pre_tokenizer": sequence("pretokenizers", {"type": "Digits", "individual_digits": True}, _BYTE_LEVEL)
    },
    "like-qwen": {"normalizer": {"type": "NFC"}, "pre_tokenizer": _split_by(_QWEN)},
    "like-llama3": {"pre_tokenizer": _split_by(_QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))},
    "like-o200k": {"pre_tokenizer": _split_by(_O200K)},
    "like-tekken": {"pre_tokenizer": _split_by(_TEKKEN)},
}
METASPACE_STEPS = {
    "like-llama2": {"normalizer": sequence("normalizers", {"type": "Prepend", "prepend": "▁"}, _MARK_SPACES)},
    "like-mistral": {"pre_tokenizer": metaspace("first", False)},
    "like-gemma": {"normalizer": _MARK_SPACES},
    "split-metaspace": {"pre_tokenizer": metaspace("always", True)},
}


def published(name):
    definition = json.loads((model(PUBLISHED[name]) / "tokenizer.json").read_text())
    return definition | {"truncation": None, "padding": None}


def with_steps(model, steps, added=()):
    blank = dict.fromkeys(["normalizer", "pre_tokenizer", "post_processor", "decoder"])
    return {"version": "1.0", "added_tokens": list(added), **blank, **steps, "model": model}


def with_tokens(definition, tokens):
    """`tokens` has the switches of each new added token."""
    old, vocab = definition["added_tokens"], definition["model"]["vocab"]
    first = max([len(vocab), *(token["id"] + 1 for token in old)])
    new = [added_token(text, first + n, False) | switches for n, (text, switches) in enumerate(tokens.items())]
    return definition | {"added_tokens": old + new}


def eager_byte_model():
    """It merges nearly any two neighbours, so that a cut in the wrong place changes the ids."""
    letters = [BYTE_CHARS[byte] for byte in range(256)]
    common = sorted({BYTE_CHARS[byte] for byte in "".join(FRAGMENTS + CONTEXTS).encode()})
    merges = [[left, right] for left in common for right in common]
    random.Random(0).shuffle(merges)
    merges += [[left + right, "a"] for left, right in merges[:2000]]
    tokens = [*letters, *map("".join, merges), "ĠThe"]  # Only `ignore_merges` reaches the last.
    return {"type": "BPE", "vocab": {token: n for n, token in enumerate(tokens)}, "merges": merges}


def train_metaspace(texts, size, steps):
    """Trains BPE with Llama 2's settings, and writes it as a tokenizer.json."""
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=(trained := io.BytesIO()),
        model_type="bpe",
        vocab_size=size,
        byte_fallback=True,
        split_digits=True,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        character_coverage=0.999,
        num_threads=1,
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    vocab = {pieces.id_to_piece(n): n for n in range(size)}
    halves = ((piece[:cut], piece[cut:]) for piece in list(vocab)[259:] for cut in range(1, len(piece)))
    merges = [[left, right] for left, right in halves if left in vocab and right in vocab]
    bpe = {"type": "BPE", "unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True, "vocab": vocab}
    return with_steps(bpe | {"merges": merges}, steps, [added_token(t, vocab[t]) for t in ("<unk>", "<s>", "</s>")])


def random_texts(count, seed=0, more=()):
    rng, fragments = random.Random(seed), [*FRAGMENTS, *more]
    # Each text draws on a few fragments, so that these meet each other in many orders.
    chosen = (rng.sample(fragments, rng.choice([2, 4, 8, 40])) for _ in range(count))
    return ["".join(rng.choices(each, k=rng.randrange(24))) for each in chosen]


def characters(step=1, start=0):
    return [chr(code) for code in range(start, sys.maxunicode + 1, step) if not 0xD800 <= code < 0xE000]


class Pair:
    """A tokenizer's kernel, and its reference."""

    def __init__(self, definition, parse_special_tokens=False, **how):
        from tokcore.encoders.kernels import plan_for
        from tokcore.encoders.kernels.engine import KernelEngine, TokenizersStages

        self.reference = Reference(json.dumps(definition), parse_special_tokens)
        stages = TokenizersStages(plan_for(definition), parse_special_tokens, self.reference.tokenizer.token_to_id)
        self.kernel = KernelEngine(stages, self.reference, **how)

    def differing(self, texts):
        got, expected = self.kernel.encode_unchecked(pa.array(texts, pa.string())), self.reference.encode_bare(texts)
        got, expected = got.to_arrow(), expected.to_arrow()
        return [] if got == expected else [text for text, a, b in zip(texts, got, expected, strict=True) if a != b]


class ModelPair(Pair):
    """The same for a .model file."""

    def __init__(self, data, **how):
        import sentencepiece

        from tokcore.encoders.kernels.engine import KernelEngine
        from tokcore.encoders.kernels.spm import SentencePieceStages
        from tokcore.encoders.spm_model import parse_model

        library = sentencepiece.SentencePieceProcessor(model_proto=data)
        self.reference = SimpleNamespace(name="", encode_bare=lambda texts: Ragged.from_lists(library.encode(texts)))
        self.kernel = KernelEngine(SentencePieceStages(parse_model(data), library.unk_id()), self.reference, **how)
