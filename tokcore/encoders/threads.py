"""The native engines would each start a thread a core, on top of the pipeline's own workers."""

import os


def limit_engine_threads(count: int) -> None:
    """For the whole process. Some engines read this once, so call it before the first batch."""
    import tokenizers

    os.environ["FASTOKENS_BPE_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(count)
    os.environ["TOKENIZERS_PARALLELISM"] = "true" if count > 1 else "false"
    if hasattr(tokenizers, "set_max_threads"):
        tokenizers.set_max_threads(count)


def engine_threads() -> int:
    """The limit, or else a thread a core."""
    limit = os.environ.get("RAYON_NUM_THREADS", "")
    return int(limit) if limit.isdecimal() and int(limit) else os.cpu_count() or 1
