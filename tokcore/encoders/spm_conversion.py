"""Makes a tokenizer.json of a SentencePiece model, as transformers 5 does."""

import base64
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tokcore.encoders.engine import EngineSource, Json, UncorrectedTokenizer
from tokcore.encoders.hf import steps
from tokcore.encoders.hf.engine import HuggingFaceEngine
from tokcore.encoders.hf.steps import SPACE
from tokcore.encoders.spm_engine import open_model
from tokcore.encoders.spm_proto import CONTROL, NORMAL, UNIGRAM, USER_DEFINED, parse_model


class SpmToken(NamedTuple):
    spelling: str
    score: float = 0.0
    kind: int = CONTROL


class Pieces(NamedTuple):
    pieces: list[SpmToken]
    trainer: Any
    normalizer: Any
    unknown_id: int
    named_tokens: dict[str, str]

    @classmethod
    def read(cls, data: bytes, name: str) -> "Pieces":
        model, stated = open_model(data, name), parse_model(data)
        pieces = [SpmToken(piece.spelling, piece.score, piece.kind) for piece in stated.pieces]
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


def load(source: EngineSource) -> HuggingFaceEngine:
    return HuggingFaceEngine.of(draft(source), source)


def draft(source: EngineSource) -> UncorrectedTokenizer:
    """The settings come from the tokenizer's class. With `own_rules` it has none, and the model's own apply."""
    settings = source.settings
    model = Pieces.read(source.files["*.model"], source.name_of("*.model"))
    first, last = ([*map(SpmToken, settings.get(key, ()))] for key in ("first", "last"))
    pieces = [*first, *model.pieces[settings.get("skipped", 0) :], *last]
    if settings["model_type"] == "BPE":
        model = model._replace(pieces=_renamed(pieces, settings.get("names", {})))
        vocabulary = _bpe(model, settings.get("own_rules", False))
    else:
        vocabulary = {"type": "Unigram", "unk_id": model.unknown_id, "vocab": [piece[:2] for piece in pieces]}
    vocabulary["byte_fallback"] = model.trainer.byte_fallback
    definition: Json = {"version": "1.0", "added_tokens": [], "post_processor": None, "model": vocabulary}
    return UncorrectedTokenizer(definition | _steps(model, settings.get("legacy", True)), {})


def _renamed(pieces: list[SpmToken], names: Mapping[str, str]) -> list[SpmToken]:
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
        normalizers += [steps.substitute(r"\A +| +\z", ""), steps.substitute(" {2,}", " ")]
    if model.normalizer.escapes_spaces:
        normalizers.append(steps.replace(" ", SPACE))
    if model.adds_space:
        normalizers += [steps.substitute(rf"\A{SPACE}", SPACE * 2)] if legacy else []
        splitters.append(steps.metaspace("always" if legacy else "first", split=False))
    if model.user_defined:
        splitters.append(steps.split("|".join(map(re.escape, sorted(model.user_defined, key=len, reverse=True)))))
    return {
        "normalizer": steps.joined("normalizers", normalizers),
        "pre_tokenizer": steps.joined("pretokenizers", splitters),
        "decoder": steps.joined("decoders", steps.piece_decoders(model.adds_space)),
    }
