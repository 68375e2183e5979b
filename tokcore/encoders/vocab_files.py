"""Reads and checks the older vocabulary files, vocab.json with merges.txt or BERT's vocab.txt, as a tokenizer.json."""

import re
from collections.abc import Iterable
from typing import Annotated, NamedTuple

import msgspec

from tokcore.core.errors import UsageError, cause_of, plural
from tokcore.encoders import hf_json
from tokcore.encoders.engine import EngineSource, LoadedFile, UncorrectedTokenizer, text_of
from tokcore.encoders.hf_engine import HuggingFaceEngine
from tokcore.encoders.hf_json import BYTE_CHARS, Json, added_token, byte_level

_LIKE_A_MARKER = re.compile(r"<.*\w.*>|\[\w+\]")
_CURE = "Copy both files again from one model."

# transformers' classes and model types, in lower case and without "Tokenizer".
_LIKE_ROBERTA = ("roberta", "bart", "longformer", "led", "mvp")
_BERT_TOKENS = {"unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}
_CASED_SHARE = 0.01
_ROUNDING = 128  # Models round their embedding tables up by less than this.


class Bpe(NamedTuple):
    """The two files of a byte-level BPE."""

    vocab: dict[str, int]
    merges: list[tuple[str, str]]  # The first has the lowest rank.
    markers: list[str]  # Entries such as <|endoftext|>, which no merge makes.

    def definition(self, special: Iterable[str] = (), unknown: str | None = None) -> Json:
        """The same tokenizer as a tokenizer.json."""
        model = {"type": "BPE", "unk_token": unknown, "vocab": self.vocab, "merges": self.merges}
        added = [added_token(token, self.vocab[token]) for token in special]
        return hf_json.tokenizer(model, added, pre_tokenizer=byte_level(False), decoder=byte_level(False))


def load_bpe(source: EngineSource) -> HuggingFaceEngine:
    draft = draft_bpe(source)
    marks_ends = sum(token.endswith("</w>") for token in draft.definition["model"]["vocab"]) > 1
    if marks_ends and not source.corrections.model.get("end_of_word_suffix"):
        raise UsageError(f"{source.name} marks word ends with </w>, so it is not GPT-2's BPE. Give its tokenizer.json.")
    return HuggingFaceEngine(draft, source)


def draft_bpe(source: EngineSource) -> UncorrectedTokenizer:
    stated = source.settings.get("tokenizer_class", "").lower().partition("tokenizer")[0]
    kind = stated or source.settings.get("model_type", "")
    bpe = read_bpe(source.files["vocab.json"], source.files["merges.txt"])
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


def read_bpe(vocab_file: LoadedFile, merges_file: LoadedFile) -> Bpe:
    vocab_name, merges_name = vocab_file.name, merges_file.name
    vocab = _read_ids(vocab_file)
    if not vocab:
        raise UsageError(f"{vocab_name} has no tokens. Fetch it again.")
    merges, made = [], set()
    for number, line in enumerate(_lines_of(merges_file), 1):
        if not line.strip() or (number == 1 and line.startswith("#version")):
            continue
        try:
            left, right = line.split()
        except ValueError:
            raise UsageError(f"{merges_name}, line {number}: not two tokens with a space between. {_CURE}") from None
        joined = left + right
        if left not in vocab or right not in vocab or joined not in vocab:
            raise UsageError(f"{merges_name}, line {number}: {line[:60]!r} does not fit {vocab_name}. {_CURE}")
        merges.append((left, right))
        made.add(joined)
    unmade = [token for token in vocab if len(token) > 1 and token not in made]
    markers = [token for token in unmade if _LIKE_A_MARKER.fullmatch(token)]
    # A lost merge leaves a token whose two halves are there. A toy vocabulary may have such tokens on purpose.
    lost = [token for token in unmade if not _LIKE_A_MARKER.fullmatch(token) and _has_halves(token, vocab)]
    if lost and len(vocab) > len(BYTE_CHARS):
        raise UsageError(
            f"{merges_name} is cut short or is another model's: no merge makes {plural(len(lost), 'token')} of "
            f"{vocab_name}, such as {lost[0]!r}. {_CURE}"
        )
    return Bpe(vocab, merges, markers)


def _has_halves(token: str, vocab: dict[str, int]) -> bool:
    return any(token[:cut] in vocab and token[cut:] in vocab for cut in range(1, len(token)))


def load_wordpiece(source: EngineSource) -> HuggingFaceEngine:
    draft, stated = draft_wordpiece(source), source.settings.get("vocab_size", 0)
    # A model's embeddings may or may not have been grown for the tokens that its configuration adds.
    sizes = [hf_json.highest_id(each.definition) + 1 for each in (draft, source.corrections.applied_to(draft))]
    if stated and not any(size == stated or (stated % 8 == 0 and 0 < stated - size < _ROUNDING) for size in sizes):
        raise UsageError(
            f"{source.files['vocab.txt'].name} has {sizes[0]:,} tokens, but config.json says {stated:,}: it is cut "
            "short or is another model's. Fetch it again, or correct vocab_size."
        )
    return HuggingFaceEngine(draft, source)


def draft_wordpiece(source: EngineSource) -> UncorrectedTokenizer:
    file, settings = source.files["vocab.txt"], source.settings
    name, lines = file.name, _lines_of(file)
    vocab = {token: number for number, token in enumerate(lines)}
    tokens = {role: settings.get(f"{role}_token", usual) for role, usual in _BERT_TOKENS.items()}
    for role in ("unk", "cls", "sep"):
        if tokens[role] not in vocab:
            raise UsageError(f"{name} has no line {tokens[role]}: it is cut short, or is not BERT's. Fetch it again.")
    special = [added_token(token, vocab[token]) for token in sorted(vocab.keys() & tokens.values())]
    definition = hf_json.tokenizer(
        {"type": "WordPiece", "unk_token": tokens["unk"], **hf_json.WORD_PIECES, "vocab": vocab},
        special + _added_tokens(source, vocab),
        normalizer=hf_json.bert_normalizer({"do_lower_case": not _is_cased(lines), **settings}),
        pre_tokenizer=hf_json.BERT_SPLIT,
        post_processor={"type": "BertProcessing", **{r: [tokens[r], vocab[tokens[r]]] for r in ("cls", "sep")}},
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
    )
    return UncorrectedTokenizer(definition, {**settings, "pad_token": tokens["pad"]})


def _is_cased(tokens: list[str]) -> bool:
    """An uncased vocabulary has capitals only in markers such as [CLS]."""
    capitalised = sum(token != token.lower() and not token.startswith(("[", "<")) for token in tokens)
    return capitalised > _CASED_SHARE * len(tokens)


def _added_tokens(source: EngineSource, vocab: dict[str, int]) -> list[Json]:
    if not (file := source.files.get("added_tokens.json")):
        return []
    name, ids = file.name, {token: number for token, number in _read_ids(file).items() if token not in vocab}
    if sorted(ids.values()) != list(range(len(vocab), len(vocab) + len(ids))):
        raise UsageError(f"The ids in {name} do not follow the vocabulary's last. Copy the files again from one model.")
    special = {token for key, token in source.settings.items() if key.endswith("_token")}
    special.update(source.settings.get("additional_special_tokens", ()))
    return [added_token(token, ids[token], token in special) for token in sorted(ids, key=ids.__getitem__)]


def _read_ids(file: LoadedFile) -> dict[str, int]:
    try:
        ids = file.json(dict[str, Annotated[int, msgspec.Meta(ge=0, lt=2**31)]])
    except ValueError as error:
        raise UsageError(f"{file.name} is cut short or is no vocabulary ({cause_of(error)}). Fetch it again.") from None
    if len(set(ids.values())) < len(ids):
        raise UsageError(f"{file.name} gives one id to several tokens. Fetch it again.")
    return ids


def _lines_of(file: LoadedFile) -> list[str]:
    """Only LF and CRLF end a line: a token may hold any other line separator."""
    text = text_of(*file).replace("\r\n", "\n")
    return text.removesuffix("\n").split("\n") if text else []
