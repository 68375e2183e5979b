"""A SentencePiece .model file: its pieces and settings, and the tokenizer.json that transformers 5 makes of it."""

import base64
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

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


class _Piece(NamedTuple):
    spelling: str
    score: float = 0.0
    kind: int = CONTROL


class Pieces(NamedTuple):
    """What the conversion needs of a model."""

    pieces: list[_Piece]
    trainer: Any
    normalizer: Any
    unknown_id: int
    named_tokens: dict[str, str]

    @classmethod
    def read(cls, data: bytes, name: str) -> "Pieces":
        model, stated = open_model(data, name), parse_model(data)
        pieces = [_Piece(piece.spelling, piece.score, piece.kind) for piece in stated.pieces]
        ids = {"bos_token": model.bos_id(), "eos_token": model.eos_id(), "unk_token": model.unk_id()}
        named = {role: pieces[number].spelling for role, number in ids.items() if number >= 0}
        return cls(pieces, stated.trainer, stated.normalizer, model.unk_id(), named)

    @property
    def model_type(self) -> str:
        return "Unigram" if self.trainer.model_type == UNIGRAM else "BPE"

    @property
    def adds_space(self) -> bool:
        return self.normalizer.adds_space

    @property
    def controls(self) -> list[str]:
        return [piece.spelling for piece in self.pieces if piece.kind == CONTROL]

    @property
    def user_defined(self) -> list[str]:
        return [piece.spelling for piece in self.pieces if piece.kind == USER_DEFINED]


def draft(source: EngineSource) -> UncorrectedTokenizer:
    """The model as a tokenizer.json.

    The settings come from the tokenizer's class. `own_rules` means that there is no class, so the model's own apply.
    """
    settings = source.settings
    model = Pieces.read(source.files["*.model"], source.name_of("*.model"))
    first, last = ([*map(_Piece, settings.get(key, ()))] for key in ("first", "last"))
    pieces = [*first, *model.pieces[settings.get("skipped", 0) :], *last]
    if settings["model_type"] == "BPE":
        model = model._replace(pieces=_renamed(pieces, settings.get("names", {})))
        vocabulary = _bpe(model, settings.get("own_rules", False))
    else:
        vocabulary = {"type": "Unigram", "unk_id": model.unknown_id, "vocab": [piece[:2] for piece in pieces]}
    vocabulary["byte_fallback"] = model.trainer.byte_fallback
    definition: Json = {"version": "1.0", "added_tokens": [], "post_processor": None, "model": vocabulary}
    return UncorrectedTokenizer(definition | _steps(model, settings.get("legacy", True)), {})


def _renamed(pieces: list[_Piece], names: Mapping[str, str]) -> list[_Piece]:
    """Models give new names to pieces that they kept spare."""
    kept = {piece.spelling for number, piece in enumerate(pieces) if str(number) not in names}
    free = {int(number): name for number, name in names.items() if name not in kept}
    return [piece._replace(spelling=free[number]) if number in free else piece for number, piece in enumerate(pieces)]


def _bpe(model: Pieces, own_rules: bool) -> Json:
    """The file has no merges, so any two pieces that spell a third are one. transformers ranks them in two ways."""
    ids = {piece.spelling: number for number, piece in enumerate(model.pieces)}
    if own_rules:
        scores = {piece.spelling: piece.score for piece in model.pieces if piece.kind == NORMAL}
        merges = sorted(_halves(scores), key=lambda pair: (-scores["".join(pair)], ids["".join(pair)], pair))
    else:
        merges = sorted(_halves(ids), key=lambda pair: ids["".join(pair)])
    switches = {"fuse_unk": True, "ignore_merges": own_rules and bool(model.user_defined)}
    return {"type": "BPE", "unk_token": model.named_tokens["unk_token"], **switches, "vocab": ids, "merges": merges}


def _halves(pieces: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for piece in pieces:
        for cut in range(1, len(piece)):
            if piece[:cut] in pieces and piece[cut:] in pieces:
                yield piece[:cut], piece[cut:]


def _steps(model: Pieces, legacy: bool) -> Json:
    normalizers, splitters = [], []
    if charsmap := model.normalizer.charsmap:
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()})
    if model.normalizer.trims_spaces:
        normalizers += [hf_json.substitute(r"\A +| +\z", ""), hf_json.substitute(" {2,}", " ")]
    if model.normalizer.escapes_spaces:
        normalizers.append(hf_json.replace(" ", METASPACE))
    if model.adds_space:
        if legacy:
            normalizers.append(hf_json.substitute(rf"\A{METASPACE}", METASPACE * 2))
        splitters.append(hf_json.metaspace("always" if legacy else "first", split=False))
    if model.user_defined:
        splitters.append(hf_json.split("|".join(map(re.escape, sorted(model.user_defined, key=len, reverse=True)))))
    return {
        "normalizer": hf_json.joined("normalizers", normalizers),
        "pre_tokenizer": hf_json.joined("pretokenizers", splitters),
        "decoder": hf_json.joined("decoders", hf_json.piece_decoders(model.adds_space)),
    }
