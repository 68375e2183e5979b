"""Reformer's tokenizer, which takes any SentencePiece model."""

import os
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from tokcore.encoders.engine import LoadedFile, PathLike
from tokcore.encoders.pieces import PieceTokenizer
from tokcore.encoders.spm_model import open_model
from tokcore.storage import write_file

__all__ = ["ReformerTokenizer"]

_SAMPLING: dict[str, Any] = {"enable_sampling": True, "nbest_size": 64, "alpha": 0.1}


class ReformerTokenizer(PieceTokenizer):
    """Adds no EOS. A pickle holds the model, so it needs no file.

    Those `additional_special_tokens` that the model lacks get the ids after its last. If it lacks `eos_token` or
    `pad_token`, that token has no id.
    """

    def __init__(
        self,
        vocab_file: PathLike,
        eos_token: str | None = "</s>",
        unk_token: str | None = "<unk>",
        pad_token: str | None = "<pad>",
        additional_special_tokens: Iterable[str] | None = None,
        *,
        parse_special_tokens: bool = False,
    ) -> None:
        self.vocab_file = os.fspath(vocab_file)
        self.additional_special_tokens = list(additional_special_tokens or ())
        self._file = LoadedFile.at(vocab_file).data
        self._model = open_model(self._file, self.vocab_file)
        vocab = {piece: i for i, piece in enumerate(self._model.id_to_piece(list(range(self.vocab_size))))}
        self._added = [token for token in dict.fromkeys(self.additional_special_tokens) if token not in vocab]
        vocab |= {token: i for i, token in enumerate(self._added, self.vocab_size)}
        named = {"eos": eos_token, "unk": unk_token, "pad": pad_token}
        super().__init__(vocab, named, self.additional_special_tokens, parse_special_tokens)

    @property
    def vocab_size(self) -> int:
        """The model's pieces. `len` also counts the tokens that were added."""
        return self._model.get_piece_size()

    @property
    def _unknown_id(self) -> int:
        return self._model.unk_id()

    def encode(self, text: str, sample: bool = False) -> list[int]:
        """With `sample`, the segmentation is drawn at random from the 64 best."""
        return [each for part, special in self._parts(text) for each in self._encode(part, special, int, sample)]

    def tokenize(self, text: str, sample: bool = False) -> list[str]:
        return [each for part, special in self._parts(text) for each in self._encode(part, special, str, sample)]

    def _encode(self, part: str, is_special: bool, kind: type, sample: bool) -> list:
        if is_special:
            return [part if kind is str else self._ids[part]]
        return self._model.encode(part, out_type=kind, **(_SAMPLING if sample else {}))

    def convert_tokens_to_string(self, tokens: Iterable[str]) -> str:
        runs = groupby(tokens, self._added.__contains__)
        return " ".join(" ".join(run) if added else self._model.decode_pieces(list(run)) for added, run in runs)

    def save_vocabulary(self, save_directory: PathLike) -> tuple[str]:
        """Writes the model as spiece.model, and gives its path."""
        return (write_file(os.path.join(save_directory, "spiece.model"), self._file),)
