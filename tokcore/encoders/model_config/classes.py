"""transformers' tokenizer classes, as far as ids go, and the one that AutoTokenizer chooses for a model."""

import tomllib
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import cache, partial
from importlib import resources
from typing import Any, NamedTuple

from tokcore.encoders import hf_json
from tokcore.encoders.hf_json import CHARSMAP, METASPACE, STRIP_RIGHT, Json, metaspace
from tokcore.encoders.model_config import ModelConfig, spelling


class CannotFollow(Exception):
    """Its text completes "tokcore cannot follow ...", and names a setting or a class."""


class Rules(NamedTuple):
    """transformers 5 takes only the vocabulary from a tokenizer.json, and the rest from the class."""

    model: Json
    normalizers: Sequence[Json]
    pre_tokenizers: Sequence[Json]
    decoders: Sequence[Json] = ()  # Empty where the vocabulary's own decoder does as well.
    layouts: tuple[str, str] | None = None  # For a text and for a pair. None leaves it to the files.
    layouts_give_way: bool = False  # Whether those of a tokenizer.json, or add_bos_token and add_eos_token, win.
    unnamed_tokens: Sequence[Any] | None = None  # In place of additional_special_tokens.


class TokenizerClass(NamedTuple):
    model_type: str | None  # "BPE", "Unigram" or "WordPiece". None takes a tokenizer.json as it is.
    rules: Callable[[Json], Rules] | None  # Made from the class's arguments, which include the `vocab`.
    defaults: Json
    # How it numbers a SentencePiece model, as settings for `spm_model.draft`. None if tokcore does not convert it.
    pieces: Callable[[Json], Json] | None = None
    mask_takes_space: bool = False  # Whether a mask token with no stated switches swallows the space before it.
    needs_json: bool = False  # Whether transformers builds it from nothing but a tokenizer.json.
    keeps_json: bool = False  # Whether it takes a tokenizer.json as it is, apart from the markers.
    resets: str | None = None  # Which switches of its special tokens it resets: "all", or those "unstated".


def _tokens(**spellings: str | None) -> Json:
    return {f"{role}_token": token for role, token in spellings.items()}


def _bpe(
    unknown: str | None = None, *, fuse_unk: bool = False, byte_fallback: bool = False, end: str | None = None
) -> Json:
    switches = {"fuse_unk": fuse_unk, "byte_fallback": byte_fallback, "ignore_merges": False}
    return {"unk_token": unknown, "continuing_subword_prefix": None, "end_of_word_suffix": end, **switches}


def _unigram(unknown_id: int) -> Json:
    return {"unk_id": unknown_id, "byte_fallback": False}


def bos_and_eos(arguments: Json) -> tuple[str, str]:
    """The layouts that add_bos_token and add_eos_token ask for."""
    ends = (
        role if arguments.get(f"add_{role}_token") and arguments.get(f"{role}_token") else "" for role in ("bos", "eos")
    )
    single = "{} A {}".format(*ends)
    return single, " ".join([single, *(f"{word}:1" for word in single.replace("A", "B").split())])


_BERT_LAYOUTS = ("cls A sep", "cls A sep B:1 sep:1")
_ROBERTA_LAYOUTS = ("cls A sep", "cls A sep sep B sep")
_BOS_EOS_LAYOUTS = ("bos A eos", "bos A eos eos B eos")
_BERT_TOKENS = _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_DEBERTA_TOKENS = _BERT_TOKENS | _tokens(bos="[CLS]", eos="[SEP]")
_ROBERTA_TOKENS = _tokens(bos="<s>", eos="</s>", sep="</s>", cls="<s>", unk="<unk>", pad="<pad>", mask="<mask>")


# transformers' classes that cut text into words first: byte-level BPE, and WordPiece.

_END = "<|endoftext|>"


def _gpt2(given: Json, layouts: tuple[str, str] | None = None) -> Rules:
    return Rules(_bpe(), [], [hf_json.byte_level(given.get("add_prefix_space"))], layouts=layouts)


def _neox(given: Json) -> Rules:
    return _gpt2(given, bos_and_eos(given))._replace(normalizers=[hf_json.NFC])


def _qwen(pattern: str, given: Json) -> Rules:
    return Rules(
        _bpe(), [hf_json.NFC], [hf_json.split(pattern), hf_json.byte_level(given.get("add_prefix_space"), False)]
    )


def _cohere(given: Json) -> Rules:
    return Rules(_bpe(), [hf_json.NFC], [hf_json.DIGITS, hf_json.byte_level(given.get("add_prefix_space"))])


def _whisper(given: Json) -> Rules:
    for key in ("language", "task", "predict_timestamps"):
        if given.get(key):
            raise CannotFollow(f"the setting {key}")
    start = "<|startoftranscript|> <|notimestamps|>"
    return _gpt2(given, (f"{start} A eos", f"{start} A B:1 eos:1"))


def _clip(given: Json) -> Rules:
    return Rules(
        _bpe(spelling(given["unk_token"]), end="</w>"),
        [hf_json.NFC, hf_json.substitute(r"\s+", " "), hf_json.LOWERCASE],
        [hf_json.split(hf_json.CLIP, "Removed", invert=True), hf_json.byte_level(False)],
        [hf_json.byte_level(False), hf_json.replace("</w>", " ")],
        _BOS_EOS_LAYOUTS,
    )


def _openai_gpt(given: Json) -> Rules:
    model, decoder = _bpe(spelling(given["unk_token"]), end="</w>"), {"type": "BPEDecoder", "suffix": "</w>"}
    return Rules(model, [hf_json.bert_normalizer({"do_lower_case": True})], [hf_json.BERT_SPLIT], [decoder])


def _bert(given: Json, layouts: tuple[str, str] = _BERT_LAYOUTS) -> Rules:
    model = {"unk_token": spelling(given["unk_token"]), **hf_json.WORD_PIECES}
    return Rules(model, [hf_json.bert_normalizer(given)], [hf_json.BERT_SPLIT], layouts=layouts)


def _dpr(given: Json) -> Rules:
    return _bert(given | {"do_lower_case": True})


_GPT2_TOKENS = _tokens(unk=_END, bos=_END, eos=_END)
_QWEN_TOKENS = _tokens(unk=_END, eos=_END, pad=_END)
_COHERE_TOKENS = _tokens(
    unk="<UNK>",
    bos="<BOS_TOKEN>",
    eos="<|END_OF_TURN_TOKEN|>",
    pad="<PAD>",
    cls="<CLS>",
    sep="<SEP>",
    mask="<MASK_TOKEN>",
)
_GPT2 = TokenizerClass("BPE", _gpt2, _GPT2_TOKENS | _tokens(pad=None))
_ROBERTA = TokenizerClass("BPE", partial(_gpt2, layouts=_ROBERTA_LAYOUTS), _ROBERTA_TOKENS)
_BERT = TokenizerClass("WordPiece", _bert, _BERT_TOKENS)

_WORD_CLASSES = {
    **dict.fromkeys(("GPT2", "CodeGen"), _GPT2),
    **dict.fromkeys(("Roberta", "Bart", "LED", "Longformer", "Mvp"), _ROBERTA),
    **dict.fromkeys(("Bert", "DistilBert", "Electra", "LayoutLM", "Lxmert", "MobileBert", "SqueezeBert"), _BERT),
    **dict.fromkeys(("DPRContextEncoder", "DPRQuestionEncoder"), _BERT._replace(rules=_dpr)),
    "ConvBert": _BERT._replace(keeps_json=True),
    "GPTNeoX": TokenizerClass("BPE", _neox, _GPT2_TOKENS | _tokens(pad="<|padding|>")),
    "Qwen2": TokenizerClass("BPE", partial(_qwen, hf_json.QWEN2), _QWEN_TOKENS, resets="all"),
    "Qwen3_5": TokenizerClass("BPE", partial(_qwen, hf_json.QWEN3_5), _QWEN_TOKENS, needs_json=True),
    "Cohere": TokenizerClass("BPE", _cohere, _COHERE_TOKENS, resets="unstated"),
    "Deberta": _ROBERTA._replace(defaults=_DEBERTA_TOKENS),
    "Whisper": TokenizerClass("BPE", _whisper, _GPT2_TOKENS),
    "CLIP": TokenizerClass("BPE", _clip, _QWEN_TOKENS | _tokens(bos="<|startoftext|>")),
    "OpenAIGPT": TokenizerClass("BPE", _openai_gpt, _tokens(unk="<unk>")),
    "MPNet": TokenizerClass(
        "WordPiece",
        partial(_bert, layouts=_ROBERTA_LAYOUTS),
        _ROBERTA_TOKENS | _tokens(unk="[UNK]"),
        mask_takes_space=True,
    ),
}


# transformers' classes for vocabularies that SentencePiece trained.

_ONE_SPACE = hf_json.substitute(" {2,}", " ")
_QUOTES = [hf_json.replace("``", '"'), hf_json.replace("''", '"')]
_NO_ACCENTS = [hf_json.NFKD, hf_json.STRIP_ACCENTS]


def _llama(given: Json) -> Rules:
    space = given.get("add_prefix_space") is not False
    scheme = ("always" if given.get("legacy") else "first") if space else "never"
    return Rules(_bpe(fuse_unk=True, byte_fallback=True), [], [metaspace(scheme, False)], hf_json.piece_decoders(space))


def _code_llama(given: Json) -> Rules:
    model = _bpe(spelling(given["unk_token"]), fuse_unk=True, byte_fallback=True)
    return _llama(given | {"legacy": False})._replace(model=model, layouts=bos_and_eos({"add_bos_token": True} | given))


def _gemma(given: Json) -> Rules:
    model = _bpe(spelling(given["unk_token"]), fuse_unk=True, byte_fallback=True)
    return Rules(model, [hf_json.MARK_SPACES], [], hf_json.piece_decoders(False))


def _reformer(given: Json) -> Rules:
    normalizers = [CHARSMAP, _ONE_SPACE] if given["has_charsmap"] else []
    return Rules(_bpe(spelling(given["unk_token"]), fuse_unk=True), normalizers, [metaspace()], [metaspace()])


def _nllb(given: Json) -> Rules:
    single = "A eos src_lang" if given.get("legacy_behaviour") else "src_lang A eos"
    return _reformer(given)._replace(layouts=(single, single.replace("A", "A B")))


def _by_words(given: Json, unknown_id: int, layouts: tuple[str, str]) -> Rules:
    splitter = metaspace("always" if given.get("add_prefix_space", True) else "never")
    return Rules(_unigram(unknown_id), [CHARSMAP], [hf_json.WHITESPACE_SPLIT, splitter], [splitter], layouts)


def _sentinels(given: Json) -> list[str]:
    return [f"<extra_id_{number}>" for number in range(given.get("extra_ids", 100))]


def _t5(given: Json) -> Rules:
    others = given.get("additional_special_tokens") or []
    if not any("<extra_id_" in (spelling(token) or "") for token in others):
        others = [*others, *_sentinels(given)]
    return _by_words({}, 2, ("A eos", "A eos B eos"))._replace(unnamed_tokens=others)


def _xlm_roberta(given: Json) -> Rules:
    return _by_words(given, 3, _BOS_EOS_LAYOUTS)


def _camembert(given: Json) -> Rules:
    others = given.get("additional_special_tokens", ["<s>NOTUSED", "</s>NOTUSED", "<unk>NOTUSED"])
    return _by_words(given, _unknown_id(given, 0), _BOS_EOS_LAYOUTS)._replace(unnamed_tokens=others)


def _albert(given: Json) -> Rules:
    accents = [] if given.get("keep_accents") else _NO_ACCENTS
    case = [hf_json.LOWERCASE] if given.get("do_lower_case", True) else []
    normalizers = [*_QUOTES, *accents, *case, CHARSMAP]
    return _by_words(given, 1, _BERT_LAYOUTS)._replace(normalizers=normalizers, layouts_give_way=True)


def _xlnet(given: Json) -> Rules:
    rules = _by_words({}, given.get("unk_id", 0), ("A sep cls:2", "A sep B:1 sep:1 cls:2"))
    case = [hf_json.LOWERCASE] if given.get("do_lower_case") else []
    others = given.get("additional_special_tokens", ["<eop>", "<eod>"])
    return rules._replace(normalizers=[*_QUOTES, *_NO_ACCENTS, *case, CHARSMAP], unnamed_tokens=others)


def _deberta(given: Json) -> Rules:
    case = [hf_json.LOWERCASE] if given.get("do_lower_case") else []
    plain = [hf_json.substitute(r"\s{2,}|[\n\r\t]", " "), hf_json.NFC, STRIP_RIGHT]
    normalizers = [*case, *([CHARSMAP, STRIP_RIGHT, _ONE_SPACE] if given["has_charsmap"] else plain)]
    splitter = metaspace("always" if given.get("add_prefix_space", True) else "first")
    splitters = [hf_json.PUNCTUATION, splitter] if given.get("split_by_punct") else [splitter]
    return Rules(
        _unigram(_unknown_id(given, given.get("unk_id", 1))), normalizers, splitters, [splitter], _BERT_LAYOUTS
    )


def _mbart(given: Json) -> Rules:
    rules = _by_words({}, 3, ("A eos src_lang", "A B eos src_lang"))
    return rules._replace(normalizers=[CHARSMAP, STRIP_RIGHT, hf_json.substitute(" {2,}", METASPACE)])


def _mbart50(given: Json) -> Rules:
    layouts = ("src_lang A eos", "src_lang A B eos")
    return Rules(_unigram(3), [CHARSMAP, STRIP_RIGHT, _ONE_SPACE], [metaspace()], [metaspace()], layouts)


def _unknown_id(given: Json, otherwise: int) -> int:
    unknown = spelling(given["unk_token"])
    return next((number for number, (piece, _) in enumerate(given["vocab"]) if piece == unknown), otherwise)


def _in_order(given: Json) -> Json:
    return {}


def _sentinels_last(given: Json) -> Json:
    return {"last": _sentinels(given)[::-1]}


def _as_fairseq(given: Json) -> Json:
    """Four markers take the place of the model's first three, so every other id is one higher."""
    first = [spelling(given[f"{role}_token"]) for role in ("bos", "pad", "eos", "unk")]
    return {"first": first, "skipped": 3, "last": [spelling(given["mask_token"])]}


_LLAMA_TOKENS = _tokens(unk="<unk>", bos="<s>", eos="</s>")
_INFILLING = _tokens(prefix="▁<PRE>", middle="▁<MID>", suffix="▁<SUF>", eot="▁<EOT>", fill="<FILL_ME>")
_GEMMA_TOKENS = _tokens(unk="<unk>", bos="<bos>", eos="<eos>", pad="<pad>", mask="<mask>")
_XLNET_TOKENS = _ROBERTA_TOKENS | _tokens(sep="<sep>", cls="<cls>")
_MBART_DEFAULTS = _ROBERTA_TOKENS | {"src_lang": "en_XX"}
_MBART50_DEFAULTS = _MBART_DEFAULTS | _tokens(bos=None)

_PIECE_CLASSES = {
    **dict.fromkeys(("Llama", "Phi3"), TokenizerClass("BPE", _llama, _LLAMA_TOKENS, _in_order)),
    "CodeLlama": TokenizerClass("BPE", _code_llama, _LLAMA_TOKENS | _INFILLING, _in_order),
    "Gemma": TokenizerClass("BPE", _gemma, _GEMMA_TOKENS, _in_order),
    "Reformer": TokenizerClass("BPE", _reformer, _tokens(eos="</s>", unk="<unk>"), _in_order, resets="unstated"),
    "Nllb": TokenizerClass("BPE", _nllb, _ROBERTA_TOKENS | {"src_lang": "eng_Latn"}, mask_takes_space=True),
    "T5": TokenizerClass("Unigram", _t5, _tokens(eos="</s>", unk="<unk>", pad="<pad>"), _sentinels_last),
    "XLMRoberta": TokenizerClass("Unigram", _xlm_roberta, _ROBERTA_TOKENS, _as_fairseq),
    "Camembert": TokenizerClass("Unigram", _camembert, _ROBERTA_TOKENS, mask_takes_space=True),
    "Albert": TokenizerClass("Unigram", _albert, _DEBERTA_TOKENS | _tokens(unk="<unk>", pad="<pad>"), _in_order),
    "XLNet": TokenizerClass("Unigram", _xlnet, _XLNET_TOKENS, _in_order, mask_takes_space=True),
    "DebertaV2": TokenizerClass("Unigram", _deberta, _DEBERTA_TOKENS, _in_order),
    "MBart": TokenizerClass("Unigram", _mbart, _MBART_DEFAULTS, mask_takes_space=True),
    "MBart50": TokenizerClass("Unigram", _mbart50, _MBART50_DEFAULTS, mask_takes_space=True),
}


# Which class AutoTokenizer chooses for a model.

AS_IT_IS = "PreTrained"
_OTHER_NAMES = ("TokenizersBackend", "MistralCommonBackend", "Bloom", "MT5")  # These mean AS_IT_IS. 5.x has no MT5.
CLASSES = {AS_IT_IS: TokenizerClass(None, None, {}, _in_order)} | _WORD_CLASSES | _PIECE_CLASSES
# Hub models that transformers knows to name a wrong class.
_MISLABELLED = (
    *("deepseek-ai/deepseek-r1-distill-llama-*", "deepseek-ai/deepseek-coder-*", "allenai/dolma2-tokenizer"),
    *("google/umt5-small", "naver-clova-ix/donut-*", "stepfun-ai/step-3.7-*"),
    *("salesforce/blip2-opt-*", "salesforce/blip2-flan-t5-*", "salesforce/instructblip-flan-t5-*"),
)


def class_for(name: str, config: ModelConfig, is_byte_level: bool) -> str:
    """A key of CLASSES. `name` is the user's, and `is_byte_level` describes the model's tokenizer.json."""
    custom = config.tokenizer.get("auto_map")
    if custom and (not isinstance(custom, dict) or custom.get("AutoTokenizer")):
        raise CannotFollow("auto_map, which names a tokenizer in the model's own Python code")
    if "fast_tokenizer_files" in config.tokenizer:
        raise CannotFollow("fast_tokenizer_files")
    chosen = _chosen(name, config, is_byte_level)
    if chosen not in CLASSES and chosen not in _OTHER_NAMES:
        raise CannotFollow(f"the class {chosen}Tokenizer")
    return chosen if chosen in CLASSES else AS_IT_IS


def _chosen(name: str, config: ModelConfig, is_byte_level: bool) -> str:
    usual_classes, overruled = model_types()
    model, stated = config.model, (config.stated_class or "").removesuffix("Tokenizer")
    kind = model.get("model_type", "")
    if any(fnmatchcase(name.lower().partition("@")[0], pattern) for pattern in _MISLABELLED):
        return AS_IT_IS
    if not stated:
        kind = model.get("encoder", {}).get("model_type") if kind == "encoder-decoder" else kind
        return usual_classes.get(kind, AS_IT_IS)
    usual, is_overruled = usual_classes.get(kind), kind in overruled or model.get("model_name") in overruled
    if usual and (is_overruled or usual == AS_IT_IS):
        return usual
    return AS_IT_IS if stated == "Llama" and is_byte_level else stated


@cache
def model_types() -> tuple[dict[str, str], list[str]]:
    """Each model type's usual class, and the types for which that class wins over a stated one."""
    table = tomllib.loads(resources.files(__package__).joinpath("model_types.toml").read_text("utf-8"))
    return {kind: name for name, kinds in table["classes"].items() for kind in kinds}, table["overruled"]
