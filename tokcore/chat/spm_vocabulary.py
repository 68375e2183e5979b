"""Chat with a SentencePiece .model, which is cut at its special tokens as transformers cuts Llama's."""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise

import pyarrow as pa

from tokcore.chat.vocabulary import Text, Vocabulary, spellings_of
from tokcore.core.ragged import Ragged
from tokcore.core.runtime import engine_threads
from tokcore.encoders.pieces import pattern_of
from tokcore.encoders.spelling import bytes_of
from tokcore.encoders.spm_engine import open_model

# Protobuf merges what is appended to a message. This sets normalizer_spec.add_dummy_prefix to false.
_NO_PREFIX = b"\x1a\x02\x18\x00"
_MARKUP = re.compile(r"<[^\s<>]+>|\[[^\s\[\]]+\]")


class SentencePieceVocabulary(Vocabulary):
    def __init__(self, data: bytes, name: str, named: Collection[str], source: str) -> None:
        """The pieces that `source`, the template, spells as markup are special too: a .model does not mark them."""
        self._model = model = open_model(data, name)
        pieces = [model.id_to_piece(number) for number in range(model.get_piece_size())]
        wanted = {*named, *_MARKUP.findall(source)}
        self._ids = {
            piece: number
            for number, piece in enumerate(pieces)
            if model.is_control(number) or model.is_unknown(number) or piece in wanted
        }
        self.special = self.markers = self._ids
        self.spellings, self._finder = spellings_of(list(map(bytes_of, pieces))), pattern_of(self._ids)
        # A model that tidies white space, as T5's does, starts every stretch with one space whatever it is given.
        self._adds_space = model.normalize("a").startswith("▁") and model.normalize(" a") != model.normalize("a")
        if self._adds_space:
            self._model = open_model(data + _NO_PREFIX, name)

    def encode(self, texts: Sequence[Text], array: pa.Array) -> Ragged:
        rows = list(map(self._cut, texts))
        stretches = [part for row in rows for part in row if isinstance(part, str)]
        encoded = iter(self._model.encode(stretches, num_threads=engine_threads()) if stretches else ())
        return Ragged.from_lists(
            [[each for part in row for each in (next(encoded) if isinstance(part, str) else (part,))] for row in rows]
        )

    def _cut(self, each: Text) -> list[str | int]:
        """Stretches of text, and the ids of the special tokens between them."""
        text, literals, start = each.text, set(each.literals), 0
        parts: list[str | int] = []
        cuts: list[int] = []
        for found in [*self._finder.finditer(text), None]:
            if found and found.start() in literals:
                if self._ids[found[0]] in self._model.encode(found[0]):  # The model itself would find it.
                    cuts.append(found.start() + 1)
                continue
            stretches = [text[a:b] for a, b in pairwise([start, *cuts, found.start() if found else len(text)])]
            if self._adds_space and not start and stretches[0][:1] not in ("", " ", "▁"):
                stretches[0] = " " + stretches[0]
            parts += [*stretches, self._ids[found[0]]] if found else stretches
            start, cuts = found.end() if found else 0, []
        return parts
