"""Random access to a finished dataset."""

import operator
import os
from collections.abc import Iterator, Sequence
from itertools import chain, count
from typing import Any, overload

from tokcore import storage
from tokcore.core.errors import DatasetError, UsageError, short
from tokcore.core.summary import Paragraph, as_html
from tokcore.dataset.batch_loader import BatchMaker, Collate, Identity, Loader, require_batch_size, require_rank
from tokcore.dataset.batches import columns_of_arrow, columns_of_records, ready_to_stack
from tokcore.dataset.excerpts import shown_record
from tokcore.dataset.hf_view import to_hf
from tokcore.dataset.manifest import own_encoder
from tokcore.dataset.open_shards import Fetcher, OpenShards, ShardIndex
from tokcore.dataset.order import Order
from tokcore.dataset.versions import VersionGone, open_in, open_version
from tokcore.shards.cache import LEAST_BYTES
from tokcore.shards.folder import Folder

_CACHE_BYTES = 10**10
_SHOWN_RECORDS, _TOKENS_OF_EACH, _TOKENS_OF_A_RECORD = 3, 200, 1000  # In a notebook.
_FETCHED_AT_ONCE = 64  # Records, when iterating over a remote dataset.

# What a copy needs to open the shards again: their folder, split and identity, and the cache's folder and size.
Pointer = tuple[Folder, str, str, tuple[str, int] | None]


def open_dataset(
    path: str | os.PathLike[str],
    split: str = "train",
    *,
    version: int | str | None = None,
    cache: str | os.PathLike[str] | None = None,
    cache_bytes: float | None = None,
) -> "Dataset":
    """Opens one split of the dataset in the folder or URL `path`, which may end in @N or @tag.

    It holds the newest version, or the one with the number or tag `version`, whatever is published later.

    What is fetched from a URL is kept in the local folder `cache`, if one is given, up to `cache_bytes` (10 GB).

    >>> open_dataset("out")[0]
    {'input_ids': array([15496,   995, 50256], dtype=int32)}
    """
    cached = _cache_setting(cache, cache_bytes)
    folder, manifest, _ = open_version(path, version)
    manifest.require_split(split, folder.root)
    shards = OpenShards(folder, manifest, split, cached)
    return Dataset((folder, split, shards.index.identity, cached), Order(range(shards.index.records)), shards)


def _cache_setting(folder: str | os.PathLike[str] | None, limit: float | None) -> tuple[str, int] | None:
    if folder is None:
        if limit is not None:
            raise UsageError("`cache_bytes` needs a folder as `cache`.")
        return None
    if not isinstance(folder, str | os.PathLike) or storage.is_remote(os.fspath(folder)):
        raise UsageError(f"`cache` must be a local folder, not {folder!r}.")
    limit = _CACHE_BYTES if limit is None else limit
    if isinstance(limit, str) or not LEAST_BYTES <= limit < 2**63:
        raise UsageError(f"`cache_bytes` must be a number of bytes from {LEAST_BYTES:,} up, as 50e9 is, not {limit!r}.")
    return storage.absolute(folder), int(limit)


class Record(dict[str, Any]):
    """A dict that can show itself in a notebook. A copy or a pickle of it is a plain one."""

    __slots__ = ("place",)
    place: "tuple[Dataset, int]"

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _repr_html_(self) -> str:
        data, index = self.place
        return data._as_html([index], _TOKENS_OF_A_RECORD)


class Dataset:
    """The records of one split, or a view of them. Get one from `open_dataset`.

    A record is a dict: `input_ids` as a read-only NumPy array, then whichever of `attention_mask`,
    `token_type_ids`, `seq_lengths`, `labels`, `position_ids`, `label` and other fields the dataset has. It pickles as a
    pointer to these very records, so a copy reads the same version.
    """

    def __init__(self, pointer: Pointer, order: Order, shards: OpenShards | None = None) -> None:
        self._folder, self._split, self._identity, self._cache = pointer
        self._pointer, self._order, self._opened = pointer, order, shards
        self._fetcher: Fetcher | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._pointer, self._order)

    def _view(self, order: Order) -> "Dataset":
        return Dataset(self._pointer, order, self._opened)

    @property
    def _shards(self) -> OpenShards:
        # On first use, since a DataLoader passes on an error from there, but not one from unpickling.
        if self._opened is None:
            folder, manifest, _ = open_in(self._folder, self._folder.version)
            shards = OpenShards(folder, manifest, self._split, self._cache)
            if shards.index.identity != self._identity:
                raise DatasetError(f"{self._folder.root} has been replaced since it was opened. Open it again.")
            self._opened = shards
        return self._opened

    @property
    def version(self) -> int:
        """The number of the version that it holds."""
        return self._folder.version or 1

    def __repr__(self) -> str:
        shuffled = ", shuffled" if self._order.shuffles else ""
        return f"<tokcore dataset {self._folder.root}, split {self._split}, {len(self):,} records{shuffled}>"

    def _repr_html_(self) -> str:
        manifest, shuffled = self._shards.manifest, ", shuffled" if self._order.shuffles else ""
        rows = [
            ("records", f"{len(self):,} of {self._split}{shuffled}"),
            ("columns", ", ".join(self._shards.schema.for_trainers)),
            ("tokenizer", manifest.tokenizer.spec.name if manifest.tokenizer else "none"),
        ]
        about = Paragraph(f"{short(self._folder.root)}, version {self.version}", rows)
        return self._as_html(range(len(self))[:_SHOWN_RECORDS], _TOKENS_OF_EACH, about)

    def _as_html(self, indices: Sequence[int], tokens: int, *paragraphs: Paragraph) -> str:
        shards = self._shards
        encoder = own_encoder(shards.folder, shards.manifest) if shards.manifest.tokenizer and indices else None
        records = [
            shown_record(i % len(self), self[i], self.origins(i), shards.schema, encoder, tokens) for i in indices
        ]
        return as_html("core/notebook.html.jinja", paragraphs=paragraphs, records=records)

    def __len__(self) -> int:
        return len(self._order.rows)

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> "Dataset": ...
    def __getitem__(self, index: int | slice) -> "dict[str, Any] | Dataset":
        """A record, or for a slice a view, which reads nothing until it is used."""
        if isinstance(index, slice):
            return self._view(self._order.sliced(index))
        number, shards = self._number(index), self._shards
        return self._as_record(index, self._records([number])[0] if shards.is_remote else shards.record(number))

    def _as_record(self, index: int, values: dict[str, Any]) -> Record:
        record = Record(values)
        record.place = self, index
        return record

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """What a PyTorch DataLoader calls for a batch. Its default collation can stack these, and a model take them."""
        numbers, shards = [self._number(index) for index in indices], self._shards
        return ready_to_stack(self._records(numbers), shards.schema_at(numbers[0]), shards.pad_id) if numbers else []

    def __iter__(self) -> Iterator[dict[str, Any]]:
        records: Iterator[dict[str, Any]] = map(self._shards.record, map(self._order.record_at, range(len(self))))
        if self._shards.is_remote:
            records = chain.from_iterable(self._in_lists(_FETCHED_AT_ONCE))
        return map(self._as_record, count(), records)

    def origins(self, index: int) -> list[dict[str, Any]]:
        """The documents in a record, in their order there. Each has its `source`, which is a file's path, and `line`.

        A packed row has one for each of its `seq_lengths`. A record that was made from a string of yours has none.

        >>> open_dataset("out").origins(0)
        [{'source': '/data/corpus/posts.jsonl', 'line': 1}]
        """
        return self._shards.origins(self._number(index))

    def _number(self, index: int) -> int:
        try:
            return self._order.record_at(operator.index(index))
        except IndexError:
            raise IndexError(f"Record {index} is out of range: there are {len(self):,}.") from None

    def _records(self, numbers: Sequence[int]) -> list[dict[str, Any]]:
        if not self._shards.is_remote:
            return list(map(self._shards.record, numbers))
        self._fetcher = self._fetcher or Fetcher(self._shards, self._order)
        return self._fetcher.records(numbers)

    def _in_lists(self, size: int) -> Iterator[list[dict[str, Any]]]:
        return (self._records(self._order.records(start, start + size)) for start in range(0, len(self), size))

    def shuffled(self, seed: int, epoch: int = 0) -> "Dataset":
        """A view of the same records, in an order that follows from `seed`, `epoch` and their number alone.

        It is the same on every machine and in every release.
        """
        return self._view(self._order.shuffled(int(operator.index(seed)), int(operator.index(epoch))))

    def batches(self, size: int, *, drop_last: bool = False) -> Iterator[dict[str, Any]]:
        """The records in order, `size` at a time, as a dict of columns.

        A column is a list with an entry a record. In a padded dataset, each column that follows the tokens is one
        array instead, with a row a record.
        """
        require_batch_size(size)
        shards = self._shards
        view = self[: len(self) - len(self) % size] if drop_last else self
        rows, shuffles = view._order
        if shuffles or rows.step != 1 or shards.is_remote:
            return (columns_of_records(records, shards.rows_are_padded) for records in view._in_lists(size))
        stretches = shards.stretches(rows, size)
        return (columns_of_arrow(records, schema, shards.rows_are_padded) for records, schema in stretches)

    def for_rank(self, rank: int, world_size: int, *, drop_last: bool = False) -> "Dataset":
        """One of `world_size` consecutive parts, whose sizes differ by at most 1; with `drop_last`, not at all."""
        require_rank(rank, world_size)
        size = len(self) - len(self) % world_size if drop_last else len(self)
        return self[size * rank // world_size : size * (rank + 1) // world_size]

    def loader(
        self,
        batch_size: int,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        collate_fn: Collate | None = None,
        **torch_options: Any,
    ) -> "Loader[Dataset]":
        """One rank's batches of up to `batch_size` records, with `set_epoch`, `state_dict` and `load_state_dict`.

        A batch is a dict of padded int64 arrays, or what `collate_fn` makes of a list of records. With an option of
        torch's DataLoader, such as `num_workers` or `pin_memory`, one of those reads the batches and makes tensors.

        >>> next(iter(open_dataset("out").loader(batch_size=1)))
        {'input_ids': array([[15496,   995, 50256]]), 'attention_mask': array([[1, 1, 1]])}
        """
        shards = self._shards
        maker = BatchMaker(self, operator.index(seed) if shuffle else None, collate_fn, shards.schema, shards.pad_id)
        return Loader(maker, self._view_identity, batch_size, rank, world_size, drop_last, torch_options)

    @property
    def _view_identity(self) -> Identity:
        return Identity(self._identity[:32], self.version, self._split, self._order.digest)

    def _require_identity(self, saved: Identity) -> None:
        """Another version will do if the split has the same shards, as it has after a rollback."""
        own = self._view_identity
        if saved.split != own.split:
            raise UsageError(f"The state is of the split {saved.split!r}, and this loader reads {own.split!r}.")
        if saved.dataset != own.dataset:
            raise UsageError(self._where_to_find(saved))
        if saved.view != own.view:
            raise UsageError("The state is of another view of these records. Slice and shuffle them as before.")

    def _where_to_find(self, saved: Identity) -> str:
        root, is_another = self._folder.root, f"The state is of another dataset than {self._folder.root}"
        try:
            folder, manifest, _ = open_in(self._folder, saved.version)
            if ShardIndex(folder, manifest, saved.split).identity.startswith(saved.dataset):
                return (
                    f"The state is of version {saved.version} of this dataset, and version {self.version} has other "
                    f"records. To go on, use tokcore.open_dataset({root!r}, {saved.split!r}, version={saved.version})."
                )
        except VersionGone:
            is_another += f", or of its version {saved.version}, which has been cleared"
        except DatasetError:
            pass  # This dataset has no such version.
        return f"{is_another}. Open the one that it was saved from, or begin an epoch without the state."

    def to_hf(self, *, cache: str | os.PathLike[str] | None = None) -> Any:
        """These records in this order, as a `datasets.Dataset`.

        They are copied once to an Arrow file in the folder `cache`, by default in that library's own, and mapped.
        """
        return to_hf(self._shards, self._order, cache)
