"""The format `llmc-llama3`: llm.c's layout for Llama 3, whose ids take four bytes each."""

import glob
import shlex

from tokcore.shards import llmc
from tokcore.shards.format import Advice, Written
from tokcore.shards.stream import fitting_length, obstacles

_LLAMA_IDS = 128256
_BATCH_SIZE, _SEQUENCE_LENGTH = 4, 64  # The defaults of train_llama3.py.


class Llama3Writer(llmc.LlmcWriter):
    only_dtype = "int32"  # No id is negative, so these are the bytes of the trainer's uint32.
    magic, version = 20240801, 7


def _advice(written: Written) -> Advice:
    if notes := obstacles(written, needs_validation=False):
        return notes
    root = glob.escape(written.root)
    # By default it trains on its first batch over and over.
    words = ["python", "train_llama3.py", "--input_bin", f"{root}/train/*.bin", "--overfit_single_batch", "0"]
    if written.validation:
        words += ["--input_val_bin", f"{root}/{written.validation}/*.bin", "--val_loss_every", "250"]
    if length := fitting_length(written, _BATCH_SIZE * _SEQUENCE_LENGTH):
        words += ["--batch_size", "1", "--sequence_length", str(min(length, _SEQUENCE_LENGTH))]
    advice = [("llm.c", shlex.join(words))]
    if written.vocab_size != _LLAMA_IDS:
        advice.append(("note", "the trainer starts from Llama 3's weights, and these are another tokenizer's ids"))
    return advice


# Llama 3's documents begin with a BOS, so the EOS stays at their end.
FORMAT = llmc.FORMAT._replace(writer=Llama3Writer, advice=_advice, most_ids=_LLAMA_IDS, eos_first=False)
