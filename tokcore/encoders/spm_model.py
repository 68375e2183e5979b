"""A SentencePiece .model file: its pieces and settings, and the tokenizer.json that transformers 5 makes of it."""

import base64
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from sentencepiece import SentencePieceProcessor

from tokcore.core.errors import UsageError
from tokcore.encoders import hf_json
from tokcore.encoders.engine import EngineSource, UncorrectedTokenizer
from tokcore.encoders.hf_json import METASPACE, Json

NORMAL, CONTROL, USER_DEFINED, BYTE = 1, 3, 4, 6  # Kinds of piece.
UNIGRAM, BPE = 1, 2

# The fields that tokcore reads, each with its number in sentencepiece_model.proto, its type and its default.
_MESSAGES: dict[str, dict[str, tuple[int, str, str | None]]] = {
    "Piece": {"spelling": (1, "string", None), "score": (2, "float", None), "kind": (3, "int32", str(NORMAL))},
    "Trainer": {
        "model_type": (3, "int32", str(UNIGRAM)),
        "ends_words_with_space": (24, "bool", None),
        "byte_fallback": (35, "bool", None),
    },
    "Normalizer": {
        "name": (1, "string", None),
        "charsmap": (2, "bytes", None),
        "adds_space": (3, "bool", "true"),
        "trims_spaces": (4, "bool", "true"),
        "escapes_spaces": (5, "bool", "true"),
    },
    "Model": {
        "pieces": (1, "Piece", None),
        "trainer": (2, "Trainer", None),
        "normalizer": (3, "Normalizer", None),
        "self_test": (4, "bytes", None),
    },
}


def open_model(data: bytes, name: str) -> SentencePieceProcessor:
    try:
        # The normalizer follows the pieces. A file that is cut between two pieces would load, and give other ids.
        if parse_model(data).HasField("normalizer"):
            return SentencePieceProcessor(model_proto=data)
    except (DecodeError, ValueError, RuntimeError, OSError):
        pass
    raise UsageError(f"{name} is cut short or is no SentencePiece model. Fetch it again.")


def parse_model(data: bytes) -> Any:
    """Parses the fields in _MESSAGES. The library's sentencepiece_model_pb2 needs a newer protobuf than Beam allows."""
    return _model_class().FromString(data)


@cache
def _model_class() -> Any:
    file, field = descriptor_pb2.FileDescriptorProto(name="pieces.proto"), descriptor_pb2.FieldDescriptorProto
    for title, fields in _MESSAGES.items():
        message = file.message_type.add(name=title)
        for name, (number, kind, default) in fields.items():
            typed = (
                {"type": "TYPE_MESSAGE", "type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            )
            label = field.LABEL_REPEATED if name == "pieces" else field.LABEL_OPTIONAL
            message.field.add(name=name, number=number, label=label, default_value=default, **typed)
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())["Model"]


def spellings_of(model: Any, kind: int) -> list[str]:
    return [piece.spelling for piece in model.pieces if piece.kind == kind]


def draft(source: EngineSource) -> UncorrectedTokenizer:
    """The model as a tokenizer.json. The settings come from the tokenizer's class, in `loader._converted`."""
    file, settings = source.files["*.model"], source.settings
    unknown_id, model = open_model(*file).unk_id(), parse_model(file.data)
    if settings["model_type"] == "BPE":
        unknown = model.pieces[unknown_id].spelling
        _rename(model, settings.get("names", {}))
        vocabulary = {"type": "BPE", "unk_token": unknown, **_bpe(model, settings.get("own_rules", False))}
    else:
        first, last = ([(token, 0.0) for token in settings.get(key, ())] for key in ("first", "last"))
        own = [(piece.spelling, piece.score) for piece in model.pieces[settings.get("skipped", 0) :]]
        vocabulary = {"type": "Unigram", "unk_id": unknown_id, "vocab": first + own + last}
    vocabulary["byte_fallback"] = model.trainer.byte_fallback
    return UncorrectedTokenizer(hf_json.tokenizer(vocabulary, **_steps(model, settings.get("legacy", True))))


def _rename(model: Any, names: Mapping[str, str]) -> None:
    """Models give new names to pieces that they kept spare. `names` is by id."""
    kept = {piece.spelling for number, piece in enumerate(model.pieces) if str(number) not in names}
    for number, piece in enumerate(model.pieces):
        if str(number) in names and names[str(number)] not in kept:
            piece.spelling = names[str(number)]


def _bpe(model: Any, own_rules: bool) -> Json:
    """The file has no merges, so any two pieces that spell a third are one.

    transformers ranks them by id. With `own_rules`, which means that the tokenizer has no class, it goes by score.
    """
    ids = {piece.spelling: number for number, piece in enumerate(model.pieces)}
    if own_rules:
        scores = {piece.spelling: piece.score for piece in model.pieces if piece.kind == NORMAL}
        merges = sorted(_halves(scores), key=lambda pair: (-scores["".join(pair)], ids["".join(pair)], pair))
    else:
        merges = sorted(_halves(ids), key=lambda pair: ids["".join(pair)])
    ignore_merges = own_rules and bool(spellings_of(model, USER_DEFINED))
    return {"fuse_unk": True, "ignore_merges": ignore_merges, "vocab": ids, "merges": merges}


def _halves(pieces: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for piece in pieces:
        for cut in range(1, len(piece)):
            if piece[:cut] in pieces and piece[cut:] in pieces:
                yield piece[:cut], piece[cut:]


def _steps(model: Any, legacy: bool) -> Json:
    normalizers, splitters = [], []
    if charsmap := model.normalizer.charsmap:
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()})
    if model.normalizer.trims_spaces:
        normalizers += [hf_json.substitute(r"\A +| +\z", ""), hf_json.substitute(" {2,}", " ")]
    if model.normalizer.escapes_spaces:
        normalizers.append(hf_json.MARK_SPACES)
    if model.normalizer.adds_space:
        if legacy:
            normalizers.append(hf_json.substitute(rf"\A{METASPACE}", METASPACE * 2))
        splitters.append(hf_json.metaspace("always" if legacy else "first", split=False))
    if user_defined := spellings_of(model, USER_DEFINED):
        splitters.append(hf_json.split("|".join(map(re.escape, sorted(user_defined, key=len, reverse=True)))))
    return {
        "normalizer": hf_json.joined("normalizers", normalizers),
        "pre_tokenizer": hf_json.joined("pretokenizers", splitters),
        "decoder": hf_json.joined("decoders", hf_json.piece_decoders(model.normalizer.adds_space)),
    }
