"""Stores the score that a fastText classifier gives each text, and can keep texts by it."""

import mmap
import re
import struct
import tempfile
import threading
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import force_setattr

from tokcore.core.blocks import Block
from tokcore.core.errors import UsageError, printable, suggestion
from tokcore.core.options import Name, Options, Positive, option
from tokcore.steps.added_fields import require_field_name
from tokcore.steps.options import Share
from tokcore.steps.step import Apply, BuiltInStep, import_extra
from tokcore.steps.user_code import checkpoint

_MAGIC = struct.pack("<i", 793712314)
_NEWEST_VERSION, _SUPERVISED = 12, 3
_ENTRY = rb"([^\0]*+)\0.{9}"  # A word or label, its count and its kind.
_CENTROIDS = 256
_PREFIX = "__label__"
_MOST_LABELS_SHOWN = 12
_USUAL_MIN = 0.65

_loaded: weakref.WeakValueDictionary[str, "_Classifier"] = weakref.WeakValueDictionary()
_loading = threading.Lock()


class FastTextOptions(Options, frozen=True, kw_only=True):
    model: Annotated[Name, option("a fastText classifier, .bin or .ftz", "FILE", path="always")]
    label: Annotated[tuple[Name, ...], option("the labels to score; by default the likeliest one", "LABEL,LABEL")] = ()
    min: Annotated[
        Share | None, option("the lowest score of any one of these labels; 0.65 by default, or 0 with field", "SCORE")
    ] = None
    max_chars: Annotated[Positive | None, option("judge a text by so many characters at its start", "N")] = None
    field: Annotated[
        Name | None,
        option("store the score as F, by default fasttext_LABEL; with no label, the likeliest as F and F_score", "F"),
    ] = None

    def __post_init__(self) -> None:
        force_setattr(self, "label", tuple(sorted({each.removeprefix(_PREFIX) for each in self.label})))
        require_field_name(self.field)
        if not self.label and not self.field:
            raise UsageError("Give label, the one to score, or field, under which to store the likeliest label.")
        if self.min is None:
            force_setattr(self, "min", 0.0 if self.field else _USUAL_MIN)


class _Classifier:
    """The steps of one process share a model, since it can take gigabytes."""

    def __init__(self, path: str) -> None:
        # All builds of fastText have this module. The wrapper around it fails under NumPy 2 in some of them.
        self.model = import_extra("fasttext_pybind", "fasttext").fasttext()
        self.model.loadModel(path)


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
                more = ", ..." if len(known) > _MOST_LABELS_SHOWN else ""
                hint = f"{suggestion(label, known)} It has {', '.join(list(known)[:_MOST_LABELS_SHOWN])}{more}."
                raise UsageError(printable(f"The model has no label {label}.{hint}"))
        self._labels = {known[label] for label in options.label}
        field = options.field or re.sub(r"[^\w-]", "_", "_".join([self.name, *options.label]))
        self.adds = {field: "float"} if options.label else {field: "string", f"{field}_score": "float"}
        self.settling = None if options.field else "free_names"

    def set_up(self, files: Mapping[str, str]) -> Apply:
        sha256 = self.files["model"].sha256
        with _loading:
            classifier = _loaded[sha256] = _loaded.get(sha256) or _Classifier(files["model"])
        return partial(self._score, classifier)

    def _score(self, classifier: _Classifier, block: Block) -> Block:
        texts, least, check = block.texts, self.options.min or 0.0, checkpoint.get() or (lambda: None)
        if self.options.max_chars:
            texts = pc.utf8_slice_codeunits(texts, 0, self.options.max_chars)
        # Labels that score far too low are not worked out, which saves time where a model has hundreds.
        predict, count, floor = classifier.model.predict, -1 if self._labels else 1, least / 2
        best, none = [], (np.nan if floor or not self._labels else 0.0, None)
        for line in pc.replace_substring(texts, "\n", " ").cast(pa.large_binary()).to_pylist():
            check()
            found = predict(line + b"\n", count, floor, "replace")
            best.append(max((each for each in found if not self._labels or each[1] in self._labels), default=none))
        scores, (*label_field, score_field) = np.array([score for score, _ in best], float), self.adds
        for name in label_field:
            block = block.with_codes(name, [each and each.removeprefix(_PREFIX) for _, each in best])
        is_low = np.nan_to_num(scores) < least
        return self.drop(block.with_field(score_field, scores), {",".join(self.options.label) or score_field: is_low})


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
