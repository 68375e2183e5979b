"""A view as a `datasets.Dataset`: an Arrow file in that library's cache, which it maps as it does its own."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock

from tokcore import storage
from tokcore.core.errors import UsageError
from tokcore.core.options import json_digest
from tokcore.dataset.open_shards import OpenShards
from tokcore.dataset.order import Order


def to_hf(shards: OpenShards, order: Order, cache: str | os.PathLike[str] | None) -> Any:
    """The file has the view's records in the shards' order, so all shuffles of the same records share it."""
    try:
        datasets = import_module("datasets")
    except ImportError as error:
        raise UsageError("to_hf() needs Hugging Face's datasets. Install it with: pip install datasets") from error
    if cache is not None and storage.is_remote(os.fspath(cache)):
        raise UsageError(f"`cache` must be a local folder, not {cache!r}.")
    if not order.rows:
        return datasets.Dataset.from_dict({name: [] for name in shards.schema.for_trainers})
    numbers, places = _ascending(order)
    name = json_digest((shards.index.identity, shards.schema, _digest(numbers)))[:32]
    home = Path(datasets.config.HF_DATASETS_CACHE, "tokcore") if cache is None else Path(storage.absolute(cache))
    path = home / f"{name}.arrow"
    with storage.explained("write", str(path)):
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):  # Of the ranks on one machine, the first writes and the others wait.
            if not path.exists():
                _write(path, shards.picked(numbers))
    return datasets.Dataset(
        datasets.table.MemoryMappedTable.from_file(str(path)),
        indices_table=None if places is None else datasets.table.InMemoryTable(pa.table({"indices": places})),
        fingerprint=json_digest((name, order.digest))[:16],
    )


def _ascending(order: Order) -> tuple[range | np.ndarray, np.ndarray | None]:
    """The view's records by their numbers, and where each of its places is among those, unless that is the same."""
    if not order.shuffles and order.rows.step > 0:
        return order.rows, None
    numbers, places = np.unique(order.all_records(), return_inverse=True)
    whole = range(numbers[0], numbers[-1] + 1)
    return whole if len(whole) == len(numbers) else numbers, places.astype(np.uint64)


def _digest(numbers: range | np.ndarray) -> str:
    return repr(numbers) if isinstance(numbers, range) else hashlib.sha256(numbers.data).hexdigest()


def _write(path: Path, batches: Iterator[pa.RecordBatch]) -> None:
    first = next(batches)
    with storage.Draft(f"{path}.{uuid.uuid4().hex}.tmp") as draft:
        with pa.ipc.new_stream(pa.PythonFile(draft, mode="w"), first.schema) as writer:
            for batch in chain([first], batches):
                writer.write_batch(batch)
        draft.keep(str(path))
