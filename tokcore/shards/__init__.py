"""The output formats. Each is a module with a `FORMAT`, and a line in a table here."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from tokcore.core.errors import DatasetError

if TYPE_CHECKING:
    from tokcore.shards.format import ShardFormat

# By name, so that `--help` need not import Arrow. `tokcore run` writes the first table, and `export` the second.
RUN_FORMATS = {
    "bin": "tokcore.shards.megatron:FORMAT",
    "parquet": "tokcore.shards.parquet:FORMAT",
}
FORMATS = {
    **RUN_FORMATS,
    "nanogpt": "tokcore.shards.nanogpt:FORMAT",
    "llmc": "tokcore.shards.llmc:FORMAT",
    "llmc-llama3": "tokcore.shards.llmc_llama3:FORMAT",
    "megatron-bridge": "tokcore.shards.megatron_bridge:FORMAT",
    "olmo": "tokcore.shards.olmo:FORMAT",
}


def shard_format(name: str) -> "ShardFormat":
    if name not in FORMATS:
        raise DatasetError(f"This tokcore knows no format {name!r}. Upgrade tokcore.")
    return resolve_name(FORMATS[name])
