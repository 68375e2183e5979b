"""Any SentencePiece .model file, through the sentencepiece library."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import sentencepiece
from sentencepiece import SentencePieceProcessor

from tokcore.core.counts import job_bytes, record_use
from tokcore.core.ragged import Ragged, join_rows, offsets_of, slices_of
from tokcore.core.runtime import engine_threads
from tokcore.encoders import long_texts
from tokcore.encoders.engine import BYTES_A_THREAD, Engine, EngineSource, Markers
from tokcore.encoders.kernels import BYTES_FOR_A_KERNEL, SWITCH, TOO_LITTLE, WORTH_A_CALL, are_switched_off
from tokcore.encoders.long_texts import reach_across_gaps, windows_of
from tokcore.encoders.pieces import pattern_of
from tokcore.encoders.spm_model import BPE, UNIGRAM, open_model, parse_model

if TYPE_CHECKING:
    from tokcore.encoders.kernels.engine import KernelEngine
    from tokcore.encoders.kernels.spm import UnigramSearch

_USUAL_RULES = ("identity", "nfkc", "nfkc_cf", "nmt_nfkc", "nmt_nfkc_cf")
WORTH_A_KERNEL = 2 << 20  # Bytes in a job, on which it saves the time that its tables take to make.
_SHORT_TEXT = 100  # Bytes. Below this a list of ids is cheaper to get than an array.


class _Differs(Exception):
    """This version of the library does not search as the kernel does."""


class _WindowedModel:
    """Encodes a huge text a window at a time, with the ids that sentencepiece gives the whole.

    The library takes up to fifty times a text's size. Windows end between characters that no piece has side by side.
    """

    def __init__(self, model: SentencePieceProcessor) -> None:
        self._model, self._stated = model, parse_model(model.serialized_model_proto())
        spellings = [piece.spelling for piece in self._stated.pieces]
        self._neighbours = {each[at : at + 2] for each in spellings for at in range(len(each) - 1)}
        steps = self._stated.normalizer
        steps.charsmap, steps.adds_space, steps.trims_spaces = b"", False, False
        self._stated.ClearField("self_test")
        self._of_normalized = SentencePieceProcessor(model_proto=self._stated.SerializeToString())

    @cached_property
    def _search(self) -> "UnigramSearch | None":
        if self._stated.trainer.model_type != UNIGRAM or are_switched_off():
            return None
        try:
            from tokcore.encoders.kernels.spm import UnigramSearch

            return UnigramSearch(self._stated, self._model.unk_id())
        except Exception:  # The library gives the same ids, so a numba that does not work costs only memory.
            return None

    def encode(self, text: bytes | str) -> np.ndarray:
        if self._stated.trainer.model_type == BPE or self._search:
            with contextlib.suppress(_Differs):
                return np.concatenate([np.zeros(0, np.int32), *self._in_windows(text)])
        return self._model.encode(text, out_type="numpy")

    def _in_windows(self, text: bytes | str) -> Iterator[np.ndarray]:
        normalized = np.frombuffer(self._model.normalize(text.encode() if isinstance(text, str) else text), np.uint8)
        unknown, so_far, previous = self._model.unk_id(), 0.0, None
        for start, stop in windows_of(normalized, lambda pair: pair not in self._neighbours):
            window = normalized[start:stop].tobytes()
            ids = self._of_normalized.encode(window, out_type="numpy")
            if self._search:
                if not np.array_equal(self._search.encode(window, 0.0)[0], ids):
                    raise _Differs
                ids, so_far = self._search.encode(window, so_far)
            yield ids[1:] if previous == ids[0] == unknown else ids  # A run of unknown characters is one token.
            previous = ids[-1]


class _Library:
    name = f"sentencepiece {sentencepiece.__version__}"

    def __init__(self, model: SentencePieceProcessor) -> None:
        self._model = model

    @cached_property
    def _windowed(self) -> _WindowedModel:
        return _WindowedModel(self._model)

    def encode_bare(self, texts: list[bytes] | list[str]) -> Ragged:
        size = sum(map(len, texts))
        if size > long_texts.HUGE_TEXT and max(map(len, texts)) > long_texts.HUGE_TEXT:
            return Ragged.from_arrays(list(map(self._encode_one, texts)))
        if size < _SHORT_TEXT * len(texts):
            return Ragged.from_lists(self._model.encode(texts, num_threads=engine_threads()))
        return Ragged.from_arrays(self._model.encode(texts, out_type="numpy", num_threads=engine_threads()))

    def _encode_one(self, text: Any) -> np.ndarray:
        if len(text) > long_texts.HUGE_TEXT:
            return self._windowed.encode(text)
        return self._model.encode(text, out_type="numpy")


class SentencePieceEngine(Engine):
    bytes_a_thread = BYTES_FOR_A_KERNEL

    def __init__(self, source: EngineSource) -> None:
        self._model = model = open_model(*source.files["*.model"])
        self._parse, self._library = source.parse_special_tokens, _Library(model)
        self._loading, self._seen = threading.Lock(), 0
        self.vocab_size = model.get_piece_size()
        self.markers = Markers(
            eos=self._stated(source.settings.get("eos_token"), model.eos_id()),
            pad=self._stated(source.settings.get("pad_token"), model.pad_id()),
            unknown=range(model.unk_id(), model.unk_id() + 1),
        )

    def _stated(self, token: str | None, own: int) -> int | None:
        """Ids in config files are not used: XLM-R's, for one, are not those of its .model."""
        found = self.find_token(token) if token else None
        return own if found is None and own >= 0 else found

    @cached_property
    def _special(self) -> dict[str, int]:
        model = self._model
        return {model.id_to_piece(i): i for i in range(self.vocab_size) if model.is_control(i) or model.is_unknown(i)}

    @cached_property
    def restarts_at_gaps(self) -> bool:
        stated = parse_model(self._model.serialized_model_proto())
        is_usual = stated.normalizer.name in _USUAL_RULES and not stated.trainer.ends_words_with_space
        return is_usual and not reach_across_gaps(piece.spelling for piece in stated.pieces)

    @cached_property
    def _kernel(self) -> "tuple[KernelEngine | None, str]":
        """Or else why there is none."""
        from tokcore.encoders.hf_reference import probes_for
        from tokcore.encoders.kernels.engine import tried
        from tokcore.encoders.kernels.spm import SentencePieceStages

        if are_switched_off():
            return None, f"{SWITCH} is set"
        stages = partial(SentencePieceStages, parse_model(self._model.serialized_model_proto()), self._model.unk_id())
        return tried(stages, self._library, probes_for({}))

    def encode_bare(self, texts: pa.Array) -> Ragged:
        return self._encode_parsed(texts.to_pylist()) if self._parse else self._encode(texts)

    def _encode(self, texts: pa.Array) -> Ragged:
        lengths = Ragged.from_bytes(texts).lengths
        size, kernel, why_slow = int(lengths.sum()), None, TOO_LITTLE
        with self._loading:
            self._seen += size
            if lengths.max(initial=0) > long_texts.HUGE_TEXT:
                why_slow = f"no kernel takes a record of over {long_texts.HUGE_TEXT >> 20} MiB with a .model file"
            elif size >= WORTH_A_CALL and max(self._seen, job_bytes()) >= WORTH_A_KERNEL:
                kernel, why_slow = self._kernel
        if kernel:
            return kernel.encode_bare(texts)
        record_use(self._library.name, size, why_slow)
        # The library takes UTF-8 as it is, which saves decoding it and encoding it again.
        parts = slices_of(texts.cast(pa.large_binary()), BYTES_A_THREAD * engine_threads())
        return Ragged.stacked(
            [self._library.encode_bare(each.to_numpy(zero_copy_only=False).tolist()) for each in parts]
        )

    def _encode_parsed(self, texts: list[str]) -> Ragged:
        """Encodes the stretches between special tokens as one batch, and puts each token's id after its stretch."""
        cuts = list(map(pattern_of(self._special).split, texts))
        plain = self._encode(pa.array([part for parts in cuts for part in parts[::2]], pa.large_string()))
        if len(plain) == len(texts):
            return plain
        after = [ids for parts in cuts for ids in (*([self._special[token]] for token in parts[1::2]), [])]
        joined = join_rows([plain, Ragged.from_lists(after)])
        return Ragged(joined.values, joined.offsets[offsets_of(np.array([len(parts) // 2 + 1 for parts in cuts]))])

    def decode(self, ids: Sequence[int]) -> str:
        model, parts, start = self._model, [], 0
        for at in [at for at, number in enumerate(ids) if model.is_control(number)]:  # The library would drop these.
            parts += [model.decode(list(ids[start:at])) or "", model.id_to_piece(ids[at])]
            start = at + 1
        return "".join([*parts, model.decode(list(ids[start:])) or ""])

    def find_token(self, text: str) -> int | None:
        number = self._model.piece_to_id(text)
        return number if self._model.id_to_piece(number) == text else None
