"""The format `nanogpt`: train.bin and val.bin, each a whole split."""

import pickle
import shlex

from tokcore.shards.format import Advice, ShardFormat, Written
from tokcore.shards.stream import StreamReader, StreamWriter, fitting_length, obstacles

_ASSUMED_IDS, _BLOCK_SIZE = 50304, 1024  # train.py's defaults.


def fixed_name(split: str) -> str:
    return f"{split}.bin"


def _other_files(vocab_size: int) -> dict[str, bytes]:
    """Only where train.py needs it, since sample.py takes any meta.pkl for a vocabulary of characters."""
    return {"meta.pkl": pickle.dumps({"vocab_size": vocab_size}, protocol=4)} if vocab_size > _ASSUMED_IDS else {}


def _advice(written: Written) -> Advice:
    if notes := obstacles(written):
        return notes
    command = f"python train.py --dataset={shlex.quote(written.root)}"
    if length := fitting_length(written, _BLOCK_SIZE):
        command += f" --block_size={length}"
    if "val" not in written.splits:  # It knows no other name.
        command = f"ln -s ./{written.validation}.bin {shlex.quote(f'{written.root}/val.bin')}; {command}"
    return [("nanoGPT", command)]


FORMAT = ShardFormat(
    StreamWriter,
    StreamReader,
    _advice,
    is_stream=True,
    fixed_name=fixed_name,
    other_files=_other_files,
    most_ids=1 << 16,
)
