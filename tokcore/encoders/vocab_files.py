"""Builds a tokenizer.json from the older files: vocab.json with merges.txt, or BERT's vocab.txt."""

from typing import Any

from tokcore.core.errors import UsageError
from tokcore.encoders.engine import EngineSource, UncorrectedTokenizer
from tokcore.encoders.files import added_token, lines_of, read_bpe, read_ids
from tokcore.encoders.hf.engine import HuggingFaceEngine

# transformers' classes and model types, in lower case and without "Tokenizer".
_LIKE_ROBERTA = ("roberta", "bart", "longformer", "led", "mvp")
_BERT_TOKENS = {"unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}
_CASED_SHARE = 0.01
_ROUNDING = 128  # Models round their embedding tables up by less than this.


def load_bpe(source: EngineSource) -> HuggingFaceEngine:
    draft = draft_bpe(source)
    marks_ends = sum(token.endswith("</w>") for token in draft.definition["model"]["vocab"]) > 1
    if marks_ends and not source.corrections.model.get("end_of_word_suffix"):
        raise UsageError(f"{source.name} marks word ends with </w>, so it is not GPT-2's BPE. Give its tokenizer.json.")
    return HuggingFaceEngine.of(draft, source)


def load_wordpiece(source: EngineSource) -> HuggingFaceEngine:
    draft = draft_wordpiece(source)
    sizes = [_size_of(each.definition) for each in (draft, source.corrections.applied_to(draft))]
    _require_size(source.name_of("vocab.txt"), sizes, source.settings.get("vocab_size", 0))
    return HuggingFaceEngine.of(draft, source)


def draft_bpe(source: EngineSource) -> UncorrectedTokenizer:
    stated = source.settings.get("tokenizer_class", "").lower().partition("tokenizer")[0]
    kind = stated or source.settings.get("model_type", "")
    files, name_of = source.files, source.name_of
    bpe = read_bpe(files["vocab.json"], name_of("vocab.json"), files["merges.txt"], name_of("merges.txt"))
    is_roberta = kind in _LIKE_ROBERTA and {"<s>", "</s>"} <= bpe.vocab.keys()
    # RoBERTa's vocabulary has GPT-2's marker left in it, as an ordinary entry.
    definition = bpe.definition(token for token in bpe.markers if not (is_roberta and token == "<|endoftext|>"))
    definition["added_tokens"] += _added_tokens(source, bpe.vocab)
    definition["pre_tokenizer"]["add_prefix_space"] = source.settings.get("add_prefix_space", False)
    if is_roberta:
        marks = {"cls": ["<s>", bpe.vocab["<s>"]], "sep": ["</s>", bpe.vocab["</s>"]]}
        switches = {"trim_offsets": True, "add_prefix_space": False}
        definition["post_processor"] = {"type": "RobertaProcessing", **marks, **switches}
        for token in definition["added_tokens"]:
            token["lstrip"] = token["content"] == "<mask>"
    return UncorrectedTokenizer(definition, source.settings)


def draft_wordpiece(source: EngineSource) -> UncorrectedTokenizer:
    name, settings = source.name_of("vocab.txt"), source.settings
    lines = lines_of(source.files["vocab.txt"], name)
    vocab = {token: number for number, token in enumerate(lines)}
    tokens = {role: settings.get(f"{role}_token", usual) for role, usual in _BERT_TOKENS.items()}
    for role in ("unk", "cls", "sep"):
        if tokens[role] not in vocab:
            raise UsageError(f"{name} has no line {tokens[role]}: it is cut short, or is not BERT's. Fetch it again.")
    added = _added_tokens(source, vocab)
    definition = {
        "version": "1.0",
        "added_tokens": [added_token(token, vocab[token]) for token in sorted(vocab.keys() & tokens.values())] + added,
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", not _is_cased(lines)),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", **{r: [tokens[r], vocab[tokens[r]]] for r in ("cls", "sep")}},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": tokens["unk"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocab,
        },
    }
    return UncorrectedTokenizer(definition, {**settings, "pad_token": tokens["pad"]})


def _added_tokens(source: EngineSource, vocab: dict[str, int]) -> list[dict[str, Any]]:
    if "added_tokens.json" not in source.files:
        return []
    name = source.name_of("added_tokens.json")
    ids = {token: n for token, n in read_ids(source.files["added_tokens.json"], name).items() if token not in vocab}
    if sorted(ids.values()) != list(range(len(vocab), len(vocab) + len(ids))):
        raise UsageError(f"The ids in {name} do not follow the vocabulary's last. Copy the files again from one model.")
    special = {token for key, token in source.settings.items() if key.endswith("_token")}
    special.update(source.settings.get("additional_special_tokens", ()))
    return [added_token(token, ids[token], token in special) for token in sorted(ids, key=ids.__getitem__)]


def _size_of(definition: dict[str, Any]) -> int:
    return 1 + max([*definition["model"]["vocab"].values(), *(token["id"] for token in definition["added_tokens"])])


def _require_size(name: str, sizes: list[int], stated: int) -> None:
    """A model's embeddings may or may not have been grown for the tokens that its configuration adds."""
    if stated and not any(size == stated or (stated % 8 == 0 and 0 < stated - size < _ROUNDING) for size in sizes):
        raise UsageError(
            f"{name} has {sizes[0]:,} tokens, but config.json says {stated:,}: it is cut short or is another model's. "
            "Fetch it again, or correct vocab_size."
        )


def _is_cased(tokens: list[str]) -> bool:
    """An uncased vocabulary has capitals only in markers such as [CLS]."""
    capitalised = sum(token != token.lower() and not token.startswith(("[", "<")) for token in tokens)
    return capitalised > _CASED_SHARE * len(tokens)
