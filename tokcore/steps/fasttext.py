"""Keeps the texts to which a fastText classifier gives a label."""

import mmap
import re
import struct
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import force_setattr

from tokcore.core.blocks import Block
from tokcore.core.errors import UsageError, printable, suggestion
from tokcore.core.options import Name, Options, Positive, option
from tokcore.steps.options import Share
from tokcore.steps.step import Apply, BuiltInStep, import_extra
from tokcore.steps.user_code import checkpoint

_MAGIC = struct.pack("<i", 793712314)
_NEWEST_VERSION, _SUPERVISED = 12, 3
_ENTRY = rb"([^\0]*+)\0.{9}"  # A word or label, its count and its kind.
_CENTROIDS = 256
_PREFIX = "__label__"
_MOST_LABELS_SHOWN = 12
_MARGIN = 0.001  # fastText adds a little to a score after it has compared that with its threshold.


class FastTextOptions(Options, frozen=True, kw_only=True):
    model: Annotated[Name, option("a fastText classifier, .bin or .ftz", "FILE", path="always")]
    label: Annotated[tuple[Name, ...], msgspec.Meta(min_length=1), option("the labels to keep", "LABEL,LABEL")]
    min: Annotated[Share, option("the lowest score of any one of these labels", "SCORE")] = 0.65
    max_chars: Annotated[Positive | None, option("judge a text by so many characters at its start", "N")] = None

    def __post_init__(self) -> None:
        force_setattr(self, "label", tuple(sorted({each.removeprefix(_PREFIX) for each in self.label})))


class FastText(BuiltInStep[FastTextOptions]):
    name = "fasttext"
    options_type = FastTextOptions
    version = "1"
    extras = ("fasttext",)
    holds_gil = True

    def __init__(self, options: FastTextOptions, folder: str = "") -> None:
        import_extra("fasttext_pybind", "fasttext")
        super().__init__(options, folder)
        model = self.files["model"]
        with tempfile.TemporaryDirectory(prefix="tokcore-") as scratch:
            known = {each.removeprefix(_PREFIX): each for each in labels_in(model.on_disk(scratch), model.path)}
        for label in options.label:
            if label not in known:
                listed = ", ".join(list(known)[:_MOST_LABELS_SHOWN]) + (
                    ", ..." if len(known) > _MOST_LABELS_SHOWN else ""
                )
                raise UsageError(
                    printable(f"The model has no label {label}.{suggestion(label, known)} It has {listed}.")
                )
        self._labels = {known[label] for label in options.label}

    def set_up(self, files: Mapping[str, str]) -> Apply:
        # All builds of fastText have this module. The wrapper around it fails under NumPy 2 in some of them.
        model = import_extra("fasttext_pybind", "fasttext").fasttext()
        model.loadModel(files["model"])
        return partial(self._filter, model.predict)

    def _filter(self, predict: Callable[..., Any], block: Block) -> Block:
        texts, least, check = block.texts, self.options.min, checkpoint.get() or (lambda: None)
        if self.options.max_chars:
            texts = pc.utf8_slice_codeunits(texts, 0, self.options.max_chars)
        scores, threshold = np.zeros(len(texts)), max(least - _MARGIN, 0.0)
        for row, line in enumerate(pc.replace_substring(texts, "\n", " ").cast(pa.large_binary()).to_pylist()):
            check()
            found = predict(line + b"\n", -1, threshold, "replace")
            scores[row] = max((score for score, label in found if label in self._labels), default=0)
        return self.drop(block, {",".join(self.options.label): scores < least})


# The model's file. fastText hardly checks it: a file that was cut short gives predictions from memory that was never
# filled, or uses up all the memory there is.


def labels_in(path: str, shown: str) -> list[str]:
    """Also checks that the file is a whole classifier."""
    with open(path, "rb") as file:
        if file.read(4) != _MAGIC:
            raise UsageError(f"{shown} is no fastText model. Give a .bin or .ftz file that is not compressed.")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _ModelFile(data, shown).labels()
            except (struct.error, OverflowError, EOFError):
                raise UsageError(f"The fastText model {shown} is cut short or damaged. Fetch it again.") from None


class _ModelFile:
    """The file has its settings, its words and labels, and two matrices, each of which may be quantized."""

    def __init__(self, data: mmap.mmap, shown: str) -> None:
        self._data, self._shown, self._at = data, shown, 0

    def labels(self) -> list[str]:
        version, model, words, labels, pruned = self._read("4x i 28x i 24x 4x 2i 8x q")
        if version > _NEWEST_VERSION or model != _SUPERVISED:
            raise UsageError(f"{self._shown} is no classifier that fastText 0.9 can read. Give a supervised model.")
        self._entries(words)
        found = [label.decode(errors="replace") for label in re.findall(_ENTRY, self._entries(labels), re.DOTALL)]
        self._at += 8 * max(pruned, 0)
        (is_quantized,) = self._read("?")
        self._skip_matrix(is_quantized)
        self._skip_matrix(self._read("?")[0] and is_quantized)
        if self._at != len(self._data):
            raise EOFError
        return found

    def _read(self, layout: str) -> tuple[Any, ...]:
        start, self._at = self._at, self._at + struct.calcsize(f"<{layout}")
        return struct.unpack_from(f"<{layout}", self._data, start)

    def _entries(self, count: int) -> bytes:
        start = self._at
        for _ in range(count):
            self._at = self._data.find(b"\0", self._at) + 10
            if self._at < start:  # There was none.
                raise EOFError
        return self._data[start : self._at]

    def _skip_matrix(self, is_quantized: bool) -> None:
        if not is_quantized:
            rows, columns = self._read("2q")
            self._at += 4 * rows * columns
            return
        has_norms, rows, code_bytes = self._read("? q 8x i")
        for codes in (code_bytes, rows) if has_norms else (code_bytes,):
            self._at += codes
            (width,) = self._read("i 12x")
            self._at += 4 * _CENTROIDS * width
