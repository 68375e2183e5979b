"""What an output format provides: its writer and reader, its limits, and advice for the trainer."""

from collections.abc import Callable
from typing import NamedTuple

from tokcore.shards.folder import Folder
from tokcore.shards.reader import ShardReader
from tokcore.shards.writer import ShardWriter

Advice = list[tuple[str, str]]  # Lines for a summary, each a heading and its text.
_VALIDATION = ("val", "valid", "validation", "dev")


class Written(NamedTuple):
    """What advice may depend on."""

    root: str
    shown_root: str  # As the user would type it.
    splits: list[str]  # Those that have records.
    smallest_shards: dict[str, int]  # The tokens in each of those splits' smallest.
    vocab_size: int
    is_stream_of_documents: bool  # Only ids, one a token, with no padding, and each record ends in a marker.
    is_packed: bool
    has_labels: bool  # That a model can take: a loss mask, targets, or classes that are numbers.
    is_causal: bool  # A causal language model could train on it.

    @property
    def validation(self) -> str | None:
        """The held-out split to watch while training. One that is called test is the last choice."""
        held_out = [name for name in self.splits if name != "train"]
        return min(held_out, key=lambda name: (name not in _VALIDATION, name == "test"), default=None)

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


class ShardFormat(NamedTuple):
    writer: Callable[[Folder, str], ShardWriter]  # Given the folder and the ids' dtype.
    reader: type[ShardReader]
    advice: Callable[[Written], Advice]
    is_stream: bool = False  # The trainer sees uint16 ids end to end, with no record's edges, and cuts them itself.
    fixed_name: Callable[[str], str] | None = None  # For a trainer that wants one file a split, under this name.
    other_files: Callable[[int], dict[str, bytes]] = lambda _: {}  # Given the vocabulary's size: by their fixed names.
    most_ids: int | None = None  # In the vocabulary.
    usual_shard_tokens: int | None = None  # By default a shard's size goes by its bytes.
    most_shard_tokens: int | None = None
    eos_first: bool = False  # Each document's EOS moves to its front.
    even_shards: bool = False  # The trainer fails on a tiny shard, so long documents are cut where a shard ends.
