"""Reads a SentencePiece model's own settings. sentencepiece_model_pb2 needs a newer protobuf than Beam allows."""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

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


def parse_model(data: bytes) -> Any:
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
