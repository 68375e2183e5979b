"""The format `olmo`: the bare arrays that OLMo-core maps, with each document's bounds and any loss mask beside them."""

import io
import zlib

import pyarrow as pa
import pyarrow.csv

from tokcore.core.columns import IDS
from tokcore.core.ragged import Ragged
from tokcore.core.schema import Schema
from tokcore.shards.folder import Folder
from tokcore.shards.format import Advice, ShardFormat, Written
from tokcore.shards.stream import StreamReader, StreamWriter

_IDS, _BOUNDS, _MASK = ".npy", ".csv.gz", ".mask"  # The trainer wants the first two. A glob for ids must miss masks.
_GZIP = 31  # Makes zlib write a gzip header, with no time in it.
_SEQUENCE_LENGTH = 4096


class OlmoWriter(StreamWriter):
    suffixes = (_IDS, _BOUNDS, _MASK)
    only_dtype = None

    def __init__(self, folder: Folder, schema: Schema, dtype: str) -> None:
        super().__init__(folder, schema, dtype)
        self._gzip = zlib.compressobj(1, wbits=_GZIP)

    def add(self, records: pa.RecordBatch) -> None:
        super().add(records)
        edges, lines = self.tokens + Ragged.from_arrow(records[IDS]).offsets, io.BytesIO()
        bounds = pa.table({"start": edges[:-1], "end": edges[1:]})
        pyarrow.csv.write_csv(bounds, lines, pyarrow.csv.WriteOptions(include_header=False))
        self.draft(_BOUNDS).write(self._gzip.compress(lines.getvalue()))
        if mask := self.schema.main.loss_mask:  # Not shifted, since the trainer does that.
            self.draft(_MASK).write(Ragged.from_arrow(records[mask]).values.astype(bool).tobytes())

    def complete(self) -> None:
        self.draft(_BOUNDS).write(self._gzip.flush())


def _advice(written: Written) -> Advice:
    if written.eos_id is None:
        return [("note", "the trainer needs an EOS, and the tokenizer states none: tokenize with --eos-token")]
    pad_id = written.eos_id if written.pad_id is None else written.pad_id
    tokenizer = f"vocab_size={written.vocab_size}, eos_token_id={written.eos_id}, pad_token_id={pad_id}"
    files, dtype = f"{written.root}/train/*", "uint16" if written.dtype == "uint16" else "uint32"
    arguments = (
        f"{files + _IDS!r}, tokenizer=olmo.TokenizerConfig({tokenizer}), dtype={dtype!r}, "
        f"sequence_length={_SEQUENCE_LENGTH}, work_dir='olmo-cache'"
    )
    if not written.has_labels:
        return [("OLMo-core", f"import olmo_core.data as olmo; dataset = olmo.NumpyFSLDatasetConfig.glob({arguments})")]
    # Left to itself, the trainer takes each EOS for a document's end, and a conversation may have one in every turn.
    setting = "import os, olmo_core.data as olmo; os.environ['OLMO_DATA_PREP_USE_ARRAY_IF_LOCAL'] = '0'"
    config = f"olmo.NumpyPaddedFSLDatasetConfig.glob({arguments}, label_mask_paths=[{files + _MASK!r}])"
    return [("OLMo-core", f"{setting}; dataset = {config}")]


# Unless it is told the dtype, the trainer takes the narrowest that the vocabulary allows.
FORMAT = ShardFormat(OlmoWriter, StreamReader, _advice, is_stream=True, keeps_loss_masks=True, narrowest_dtype=True)
