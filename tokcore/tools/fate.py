"""A labelled CSV file as padded ids in memory, with the interface of FATE's class of the same name."""

import math
import os
import re
from typing import Any

import numpy as np
import pyarrow as pa

from tokcore.core.columns import LABEL, LINE, TEXT
from tokcore.core.errors import InputError, UsageError
from tokcore.core.options import build
from tokcore.core.ragged import Ragged
from tokcore.core.units import Unit
from tokcore.encoders.encoder import FramedEncoder
from tokcore.encoders.loader import resolve_tokenizer
from tokcore.encoders.options import EncodeOptions
from tokcore.sources.batch import MissingColumn
from tokcore.sources.files import find_files
from tokcore.sources.options import ReadOptions
from tokcore.sources.reader import Reading, read_unit

_ID = "id"
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_TRUTHS = {"false": 0.0, "true": 1.0}
_GAPS = ("na", "n/a", "#n/a", "<na>", "nan", "null", "none")  # How programs write a missing number.


class TokenizerDataset:
    """Reads the columns `text`, `label` and, if there is one, `id`.

    >>> data = TokenizerDataset(text_max_length=64)
    >>> data.load("reviews.csv")
    >>> ids, label = data[0]
    """

    def __init__(
        self,
        truncation: bool = True,
        text_max_length: int = 128,
        tokenizer_name_or_path: str | os.PathLike[str] = "bert-base-uncased",
        return_label: bool = True,
    ) -> None:
        self.truncation, self.max_length, self.with_label = truncation, text_max_length, return_label
        self.tokenizer_name_or_path = tokenizer_name_or_path
        limit = text_max_length if truncation else None
        options = build(
            EncodeOptions, {"tokenizer": tokenizer_name_or_path, "max_length": limit, "parse_special_tokens": True}
        )
        self.tokenizer = FramedEncoder(resolve_tokenizer(options.tokenizer), options)
        if self.tokenizer.framing.pad is None:
            raise UsageError(f"{options.tokenizer} states no pad token. Name one in its tokenizer_config.json.")
        self.word_idx: np.ndarray = np.zeros((0, 0), np.int64)
        self.label: np.ndarray | None = None
        self.sample_ids: list[Any] | None = None
        self._classes: list[Any] = []

    def __repr__(self) -> str:
        return f"<TokenizerDataset {self.tokenizer.spec.name}, {len(self):,} rows>"

    def load(self, file_path: str | os.PathLike[str]) -> None:
        """Every row is kept, in order. One that cannot be read is an error."""
        path = os.fspath(file_path)
        table = _read(path, self.with_label)
        label, classes = _labels(table, path) if self.with_label else (None, [])
        ids = Ragged.stacked([self.tokenizer.frame(texts).ids for texts in table[TEXT].chunks])
        rows = np.full((len(ids), ids.lengths.max(), *ids.values.shape[1:]), self.tokenizer.framing.pad, np.int64)
        rows[np.arange(rows.shape[1]) < ids.lengths[:, None]] = ids.values
        self.word_idx, self.label, self._classes, self.sample_ids = rows, label, classes, _sample_ids(table[_ID])

    def get_classes(self) -> list[Any]:
        """Sorted. Where they are strings, a label is its class's index here."""
        return list(self._classes)

    def get_vocab_size(self) -> int:
        return self.tokenizer.vocab_size

    def get_sample_ids(self) -> list[Any] | None:
        return self.sample_ids

    def __len__(self) -> int:
        return len(self.word_idx)

    def __getitem__(self, item: Any) -> Any:
        return self.word_idx[item] if self.label is None else (self.word_idx[item], self.label[item])


def _read(path: str, with_label: bool) -> pa.Table:
    """Labels and ids come as written. Their types are settled later, from the whole file."""
    files = find_files([path]).files
    if len(files) > 1:
        raise UsageError(f"{path} is {len(files)} files. Give one CSV file.")
    options = ReadOptions(input_format="csv", label_field=LABEL if with_label else None, keep_field=(_ID,))
    try:
        blocks = list(read_unit(Unit(tuple(files)), Reading(options, {LABEL: "string", _ID: "string"})))
    except InputError as error:
        if not isinstance(error.__cause__, MissingColumn):
            raise
        cure = "The header must name the columns text and, unless return_label is false, label."
        raise InputError(f"{files[0].path} {error.__cause__.finding} {cure}") from None
    if rejects := [each for block in blocks for each in block.rejects]:
        raise InputError(min(rejects, key=lambda each: each.line).describe())
    if not any(block.records for block in blocks):
        raise InputError(f"{path} has no rows. Check the file.")
    return pa.Table.from_batches([block.records for block in blocks if block.records])


def _labels(table: pa.Table, path: str) -> tuple[np.ndarray, list[Any]]:
    """A float32 column, and the classes."""
    distinct = table[LABEL].combine_chunks().dictionary_encode()
    names, rows = [name.strip() for name in distinct.dictionary.to_pylist()], distinct.indices.to_numpy()
    numbers = [float(name) if _NUMBER.fullmatch(name) else _TRUTHS.get(name.lower(), math.nan) for name in names]
    others = [i for i, number in enumerate(numbers) if math.isnan(number)]
    if not others:
        values = np.array(numbers, np.float32)
        return values[rows, None], np.unique(values).tolist()
    if all(names[i].lower() in _GAPS for i in others):
        line = table[LINE][int(np.argmax(rows == others[0]))]
        raise InputError(f"{path}, line {line}: the label is {names[others[0]]}. Fill it in, or remove the row.")
    classes, indices = np.unique(np.array(names, object), return_inverse=True)
    return indices.astype(np.float32)[rows, None], classes.tolist()


def _sample_ids(column: pa.ChunkedArray) -> list[Any] | None:
    """Whole numbers only if that loses nothing, as it would of 007."""
    if column.null_count == len(column):
        return None
    try:
        numbers = column.cast(pa.int64())
    except pa.ArrowInvalid:
        return column.to_pylist()
    return (numbers if numbers.cast(column.type).equals(column) else column).to_pylist()
