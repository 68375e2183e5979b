"""The output formats. Each is a `ShardFormat` in a module, and a line in a table here."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from tokcore.core.errors import DatasetError, UsageError

if TYPE_CHECKING:
    from tokcore.shards.format import ShardFormat

# By name, so that `--help` need not import Arrow. `tokcore run` writes RUN_FORMATS, and `export` all FORMATS.
# The first of these two tables holds tokens, and the second text. Each begins with its default.
TOKEN_FORMATS = {
    "bin": "tokcore.shards.megatron:FORMAT",
    "parquet": "tokcore.shards.parquet:FORMAT",
}
TEXT_FORMATS = {
    "parquet": "tokcore.shards.parquet:FORMAT",
    "jsonl": "tokcore.shards.jsonl:PLAIN",
    "jsonl.gz": "tokcore.shards.jsonl:GZIP",
    "jsonl.zst": "tokcore.shards.jsonl:ZSTD",
}
RUN_FORMATS = TOKEN_FORMATS | TEXT_FORMATS
FORMATS = {
    **RUN_FORMATS,
    "nanogpt": "tokcore.shards.nanogpt:FORMAT",
    "llmc": "tokcore.shards.llmc:GPT2",
    "llmc-llama3": "tokcore.shards.llmc:LLAMA3",
    "megatron-bridge": "tokcore.shards.megatron_bridge:FORMAT",
    "olmo": "tokcore.shards.olmo:FORMAT",
}


def shard_format(name: str) -> "ShardFormat":
    if name not in FORMATS:
        raise DatasetError(f"This tokcore knows no format {name!r}. Upgrade tokcore.")
    return resolve_name(FORMATS[name])


def format_for(given: str | None, has_tokens: bool) -> str:
    """The format to write, which is refused if it cannot hold the records."""
    if given is None:
        return next(iter(TOKEN_FORMATS if has_tokens else TEXT_FORMATS))
    if has_tokens and given in TEXT_FORMATS.keys() - TOKEN_FORMATS:
        raise UsageError(
            f"--format {given} holds text, not tokens. Give --format {' or '.join(TOKEN_FORMATS)}; "
            "or, for text, make the dataset with --tokenizer none."
        )
    if not has_tokens and given not in TEXT_FORMATS:
        raise UsageError(
            f"--format {given} holds tokens, and a dataset with --tokenizer none has none. "
            f"Give one of {', '.join(TEXT_FORMATS)}; or tokenize the text with tokcore run."
        )
    return given
