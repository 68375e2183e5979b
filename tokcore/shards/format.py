"""What an output format provides: its writer and reader, its limits, and advice for the trainer.

A run writes a `ShardSeries` in that format for each unit and split.
"""

import hashlib
import re
from collections.abc import Callable, Collection, Iterable
from typing import Literal, NamedTuple

import pyarrow as pa

from tokcore.shards.folder import Folder, Shard, StoredFile, own_path
from tokcore.shards.reader import ShardReader
from tokcore.shards.writer import ShardWriter

Advice = list[tuple[str, str]]  # Lines for a summary, each a heading and its text.
_INDEX_STEM = "index"
SHARD_BYTES = 256 << 20
SHARD_RECORDS = 2 << 20  # The index is built in memory.
_VALIDATION = ("val", "valid", "validation", "dev")


class Written(NamedTuple):
    """What advice may depend on."""

    root: str
    shown_root: str  # As the user would type it.
    splits: list[str]  # Those that have records.
    smallest_shards: dict[str, int]  # The tokens in each of those splits' smallest.
    vocab_size: int
    dtype: str
    eos_id: int | None  # What the documents end in, or else the tokenizer's.
    pad_id: int | None
    is_stream_of_documents: bool  # Only ids, one a token, with no padding, and each record ends in a marker.
    packed_to: int | None
    has_labels: bool  # That a model can take: a loss mask, targets, or classes that are numbers.
    is_causal: bool  # A causal language model could train on it.
    index_path: str | None = None  # Of the format's `DatasetIndex`, within the folder.

    @property
    def validation(self) -> str | None:
        """The held-out split to watch while training. One that is called test is the last choice."""
        held_out = [name for name in self.splits if name != "train"]
        return min(held_out, key=lambda name: (name not in _VALIDATION, name == "test"), default=None)

    @property
    def is_packed(self) -> bool:
        return self.packed_to is not None

    @property
    def collator(self) -> str:
        return f"tokcore.Collator(model{'' if self.is_packed else ', packed=False'})"

    def for_pytorch(self) -> Advice:
        """Each line can be pasted alone."""
        data = f"tokcore.open_dataset({self.shown_root!r})"
        advice = [("PyTorch", f"import tokcore; data = {data}")]
        if self.has_labels or (self.is_causal and self.is_packed):
            # Trainer would take away the only column that says where the documents of a row without labels end.
            arguments = "'runs'" if self.has_labels else "'runs', remove_unused_columns=False"
            trainer = f"Trainer(model, transformers.TrainingArguments({arguments}), {self.collator}, {data})"
            advice.append(("Trainer", f"import tokcore, transformers; transformers.{trainer}.train()"))
        return advice


class DatasetIndex(NamedTuple):
    """One file that describes all the shards. Like them, it is named after its content."""

    suffix: str
    content: Callable[[Iterable[Shard]], Iterable[bytes]]

    def stage(self, folder: Folder, shards: Iterable[Shard]) -> StoredFile:
        with folder.draft() as draft:
            for part in self.content(shards):
                draft.write(part)
            return folder.stage(draft, own_path(_INDEX_STEM, draft.sha256, [self.suffix]) + self.suffix)


class ShardFormat(NamedTuple):
    writer: type[ShardWriter]  # It names the suffixes of a shard's files, and the ids' dtype if only one will do.
    reader: type[ShardReader]
    advice: Callable[[Written], Advice]
    is_stream: bool = False  # The trainer sees ids end to end, with no record's edges, and cuts them itself.
    fixed_name: Callable[[str], str] | None = None  # For a trainer that wants one file a split, under this name.
    other_files: Callable[[int], dict[str, bytes]] = lambda _: {}  # Given the vocabulary's size: by their fixed names.
    most_ids: int | None = None  # In the vocabulary.
    usual_shard_tokens: int | None = None  # By default a shard's size goes by its bytes.
    most_shard_tokens: int | None = None
    eos_first: bool = False  # Each document's EOS moves to its front.
    even_shards: bool = False  # The trainer fails on a tiny shard, so long documents are cut where a shard ends.
    keeps_loss_masks: bool = False  # Although it is a stream.
    narrowest_dtype: bool = False  # The ids' dtype follows from the vocabulary, and not from the sources.
    is_packed_sft: bool = False  # It holds only packed rows with labels, which the trainer pads itself.
    loads_as: Literal["tables", "lines"] | None = None  # How Hugging Face's `datasets` reads its shards, if it can.
    dataset_index: DatasetIndex | None = None

    def index_files(self, folder: Folder, shards: Iterable[Shard]) -> list[StoredFile]:
        """Stages the dataset's index, if the format has one."""
        return [self.dataset_index.stage(folder, shards)] if self.dataset_index else []

    def index_among(self, files: Iterable[StoredFile]) -> str | None:
        paths = (each.path for each in files if each.path.startswith(f"{_INDEX_STEM}-"))
        return next(paths, None) if self.dataset_index else None


def hub_split_names(splits: Collection[str]) -> dict[str, str]:
    """What each split is called in `datasets`, which takes no dash in a name and keeps `all` for itself."""
    names: dict[str, str] = {}
    for split in splits:
        name = split.replace("-", "_")
        while name.lower() == "all" or name in names.values() or (name != split and name in splits):
            name += "_"
        names[split] = name
    return names


def shard_stem(source: str, offset: int) -> str:
    """Sorts as the input does, and holds nothing that a glob, a URL or a Parquet reader would take amiss."""
    name = re.sub(r"(\.(txt|text|jsonl|ndjson|json|csv|tsv|parquet|gz|bz2|xz|zstd?))+$", "", source, flags=re.I)
    plain = re.sub(r"[^A-Za-z0-9.-]+", "_", name)[-120:].strip("_.-") or "part"
    if plain != name:  # Two sources must not end up with one name.
        plain += "-" + hashlib.sha256(source.encode()).hexdigest()[:6]
    return f"{plain}-{offset:013d}"


class ShardSeries:
    """The shards of one split from one unit. A new one begins when the last is full, so none is empty."""

    def __init__(self, new_writer: Callable[[], ShardWriter], split: str, stem: str, identity: str) -> None:
        self._new_writer = new_writer
        self._split, self._stem, self._identity = split, stem, identity
        self._open: ShardWriter | None = None
        self._shards: list[Shard] = []

    def write(self, records: pa.RecordBatch) -> None:
        if len(records):
            self._open = self._open or self._new_writer()
            self._open.write(records)
            if self._open.id_bytes >= SHARD_BYTES or self._open.records >= SHARD_RECORDS:
                self.finish()

    def finish(self) -> list[Shard]:
        if self._open:
            self._shards.append(self._open.finish(self._split, f"{self._stem}-{len(self._shards):04d}", self._identity))
            self._open = None
        return self._shards

    def abandon(self) -> None:
        if self._open:
            self._open.abandon()
