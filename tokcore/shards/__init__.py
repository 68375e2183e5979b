"""The output formats, one module each, and the writer and reader that join a shard's files."""
