"""The client for a URL, and one kind of error for every store."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tokcore.core.errors import StorageError, TokcoreError, UsageError, cause_of

EXTRAS = {"gs": "gcs", "gcs": "gcs", "s3": "s3", "s3a": "s3"}  # Which of tokcore's extras a URL's scheme needs.
CONCURRENT_REQUESTS = 32


def is_remote(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def service_of(url: str) -> str | None:
    """`gcs`, `s3`, or None for anything else."""
    return EXTRAS.get(url.partition("://")[0]) if is_remote(url) else None


def filesystem(url: str, **settings: dict[str, Any]) -> Any:
    """Each of `settings` is a table that is merged with the user's own table of that name, which wins."""
    import fsspec  # Local runs never need it.

    scheme, service = url.partition("://")[0], service_of(url)
    if service == "s3":
        # botocore would keep only 10 connections, and a process can have several threads that each want many.
        # It would also spell out its long user agent anew for each request.
        config = {"max_pool_connections": 4 * CONCURRENT_REQUESTS, "user_agent": "tokcore"}
        settings = {"config_kwargs": config, **settings}
    try:
        kind = fsspec.get_filesystem_class(scheme)
        theirs = fsspec.config.apply_config(kind, {})
        merged = {name: table | (theirs.get(name) or {}) for name, table in settings.items()}
        # A cached listing would hide what another process has just written.
        return kind(**merged, **({"use_listings_cache": False} if service else {}))
    except (ImportError, ValueError) as error:
        if service:
            cure = f"install it with `pip install '.[{service}]'` in tokcore's checkout"
            raise UsageError(f"{url} needs the `{service}` extra, tokcore[{service}]: {cure}.") from error
        raise UsageError(f"Cannot open {url}: {cause_of(error)}. Use a local path, gs://, s3:// or hf://.") from error


@contextlib.contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    """Cloud clients raise errors of their own that name neither the file nor the deed."""
    try:
        yield
    except (TokcoreError, FileNotFoundError, FileExistsError):
        raise
    except Exception as error:
        if not is_remote(path) and not isinstance(error, OSError):
            raise
        raise StorageError(
            f"Cannot {action} {path}: {cause_of(error)}. {_cure(path, error)}, then run again."
        ) from error


def _cure(path: str, error: Exception) -> str:
    if not is_remote(path):
        return "Check the disk's free space and permissions"
    if isinstance(error, NotImplementedError):
        return "Use a store that can do that" + ", such as a regional bucket" * (service_of(path) == "gcs")
    if not path.startswith("hf://"):
        return "Check access to the store"
    if http_status(error) == 429:
        return "The Hub limits requests. Wait five minutes, and set HF_TOKEN or use fewer workers"
    return "Check the network. If the repository is private or gated, set HF_TOKEN"


def http_status(error: BaseException) -> int | None:
    """Of an error from `huggingface_hub`."""
    return getattr(getattr(error, "response", None), "status_code", None)
