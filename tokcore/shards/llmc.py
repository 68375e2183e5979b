"""The formats `llmc` and `llmc-llama3`: a header that counts the tokens, and then the ids."""

import glob
import os
import shlex
import shutil
import tempfile

import numpy as np

from tokcore import storage
from tokcore.core.schema import Schema
from tokcore.shards.folder import WORK, Folder
from tokcore.shards.format import Advice, ShardFormat, Written
from tokcore.shards.stream import StreamReader, StreamWriter, fitting_length, obstacles

_GPT2_IDS = 50257  # train_gpt2.cu pads its tables to 50,304, but aborts on any id beyond GPT-2's own.
_LLAMA_IDS = 128256
_BATCH_SIZE, _GPT2_LENGTH, _LLAMA_LENGTH = 4, 1024, 64  # The defaults of train_gpt2.cu and train_llama3.py.


class LlmcWriter(StreamWriter):
    header_bytes = 1024
    magic, version = 20240520, 1

    def __init__(self, folder: Folder, schema: Schema, dtype: str) -> None:
        super().__init__(folder, schema, dtype)
        # A draft is hashed from its first byte on, so the ids wait elsewhere until the header is known.
        home = folder.at(WORK)
        self._waiting = tempfile.TemporaryFile(dir=home if os.path.isdir(home) else None)  # noqa: SIM115

    def write_ids(self, data: memoryview) -> None:
        with storage.explained("write", "a temporary file"):
            self._waiting.write(data)

    def complete(self) -> None:
        header = np.array([self.magic, self.version, self.tokens], "<i4").tobytes()
        self.draft(".bin").write(header.ljust(self.header_bytes, b"\0"))
        with self._waiting as waiting:
            waiting.seek(0)
            shutil.copyfileobj(waiting, self.draft(".bin"), 1 << 20)

    def abandon(self) -> None:
        self._waiting.close()
        super().abandon()


class Llama3Writer(LlmcWriter):
    only_dtype = "int32"  # No id is negative, so these are the bytes of the trainer's uint32.
    magic, version = 20240801, 7


def _advice_for_gpt2(written: Written) -> Advice:
    if notes := obstacles(written):
        return notes
    train, val = (f"{glob.escape(written.root)}/{name}/*.bin" for name in ("train", written.validation))
    words = ["./train_gpt2cu", "-i", train, "-j", val]
    if written.vocab_size != _GPT2_IDS:  # By default it starts from GPT-2's weights, to which other ids mean nothing.
        words += ["-e", "d12"]
    if length := fitting_length(written, _BATCH_SIZE * _GPT2_LENGTH):
        words += ["-b", "1", "-t", str(min(length, _GPT2_LENGTH))]
    return [("llm.c", shlex.join(words))]


def _advice_for_llama3(written: Written) -> Advice:
    if notes := obstacles(written, needs_validation=False):
        return notes
    root = glob.escape(written.root)
    # By default it trains on its first batch over and over.
    words = ["python", "train_llama3.py", "--input_bin", f"{root}/train/*.bin", "--overfit_single_batch", "0"]
    if written.validation:
        words += ["--input_val_bin", f"{root}/{written.validation}/*.bin", "--val_loss_every", "250"]
    if length := fitting_length(written, _BATCH_SIZE * _LLAMA_LENGTH):
        words += ["--batch_size", "1", "--sequence_length", str(min(length, _LLAMA_LENGTH))]
    advice = [("llm.c", shlex.join(words))]
    if written.vocab_size != _LLAMA_IDS:
        advice.append(("note", "the trainer starts from Llama 3's weights, and these are another tokenizer's ids"))
    return advice


GPT2 = ShardFormat(
    LlmcWriter,
    StreamReader,
    _advice_for_gpt2,
    is_stream=True,
    most_ids=_GPT2_IDS,
    usual_shard_tokens=100_000_000,  # As in llm.c's own scripts.
    most_shard_tokens=1 << 30,  # The header counts them in an int32.
    eos_first=True,
    even_shards=True,
)
# Llama 3's documents begin with a BOS, so the EOS stays at their end.
LLAMA3 = GPT2._replace(writer=Llama3Writer, advice=_advice_for_llama3, most_ids=_LLAMA_IDS, eos_first=False)
