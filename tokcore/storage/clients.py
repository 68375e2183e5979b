"""The client for a URL, and the same error messages and retries for every store."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tokcore.core.errors import StorageError, TokcoreError, UsageError, cause_of

EXTRAS = {"gs": "gcs", "gcs": "gcs", "s3": "s3", "s3a": "s3"}  # Which of tokcore's extras a URL's scheme needs.
CONCURRENT_REQUESTS = 32

_LOGIN = re.compile(
    # AWS's secret keys may hold a slash. A number after the colon is a port.
    r"(?i)(?:(?<=http://)|(?<=https://))[^/?#]*@|(?<=://)[^/@:\[]*:(?!\d+/)[^@]*@"
)
_SECRET_PARAMETER = re.compile(
    r"(?i)[?&#;][^=&]*(token|sig|signature|key|keyid|secret|passw(or)?d|pwd|credentials?|auth|authorization|jwt|code)="
    r"|[?&](?!(ref|rev|revision|commit)=)[^=&]*=[^&]*[a-z0-9]{24}"
)
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# By name, since they come from requests, urllib3 or httpx, as the version of huggingface_hub has it.
_BROKEN_CONNECTIONS = {
    "ConnectionError",
    "Timeout",
    "TimeoutError",
    "ProtocolError",
    "ChunkedEncodingError",
    "TransportError",
}
_WAITS = (1, 2, 4, 8, 8)  # Seconds, where the server names none.
_MOST_WAITING = 900  # Seconds. The Hub counts requests over five minutes.

Result = TypeVar("Result")


def is_remote(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def service_of(url: str) -> str | None:
    """`gcs`, `s3`, or None for anything else."""
    return EXTRAS.get(url.partition("://")[0]) if is_remote(url) else None


def is_directory_bucket(url: str) -> bool:
    """Whether it is one of S3's directory buckets, which list in no order and only by whole folders.

    AWS reserves these endings of a bucket's name for them.
    """
    return service_of(url) == "s3" and url.split("/")[2].endswith(("--x-s3", "--xa-s3"))


def without_secrets(text: str) -> str:
    """Takes the login and the query, which may be a signature, out of each URL."""
    text = re.sub(r"\S+://\S+", lambda url: _LOGIN.sub("", url[0]), text)
    return re.sub(r"(/[^\s?]*)\?[^\s'\")]*=[^\s'\")]*", r"\1", text)


def refuse_secrets(url: str) -> None:
    """Refuses a URL with credentials, since URLs are written into the manifest, messages and a cluster's job."""
    is_web = url.lower().startswith("http")
    if _LOGIN.search(url) or (is_web and _SECRET_PARAMETER.search(url)):
        cure = "put the login into ~/.netrc, or download the file" if is_web else "give them to the store's client"
        raise UsageError(
            f"The URL of {re.split('[?#]', _LOGIN.sub('', url))[0]} seems to hold credentials, which tokcore would "
            f"write into the dataset and its messages. Leave them out, and {cure}; see docs/inputs.md."
        )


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
        raise UsageError(
            f"Cannot open {url}: {cause_of(error)}. Use a local path, gs://, s3://, hf:// or https://."
        ) from error


@contextlib.contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    """Turns a failure into a StorageError that names the action and the file, as a cloud client's own errors do not."""
    try:
        yield
    except (TokcoreError, FileNotFoundError, FileExistsError):
        raise
    except Exception as error:
        if not is_remote(path) and not isinstance(error, OSError):
            raise
        raise StorageError(
            f"Cannot {action} {path}: {without_secrets(cause_of(error))}. {_cure(path, error)}, then run again."
        ) from error


def may_be_missing(error: BaseException) -> bool:
    """To somebody who may read a bucket's files but not list them, a missing one is forbidden."""
    cause = error.__cause__
    is_forbidden = isinstance(cause, PermissionError) and not cause.filename
    return isinstance(error, FileNotFoundError) or is_forbidden or (cause is not None and http_status(cause) == 403)


def _cure(path: str, error: Exception) -> str:
    if not is_remote(path):
        return "Check the disk's free space and permissions"
    if isinstance(error, NotImplementedError):
        example = ", such as a regional bucket" if service_of(path) == "gcs" else ""
        return f"Use a store that can do that{example}"
    if path.startswith("http"):
        return "Put your login into ~/.netrc" if http_status(error) == 401 else "Check the address and the server"
    if not path.startswith("hf://"):
        return "Check access to the store"
    if http_status(error) == 429:
        return "The Hub limits requests. Wait five minutes, and set HF_TOKEN or use fewer workers"
    return "Check the network. If the repository is private or gated, set HF_TOKEN"


def http_status(error: BaseException) -> int | None:
    """The status in an error from `huggingface_hub` or `requests`, if it has one."""
    return getattr(getattr(error, "response", None), "status_code", None)


def patiently(request: Callable[[], Result], *, reconnects: bool = True) -> Result:
    """Waits out a rate limit, a passing error or a broken connection. The clouds' clients do so themselves."""
    deadline = time.monotonic() + _MOST_WAITING
    for usual in _WAITS:
        try:
            return request()
        except Exception as error:
            is_broken = reconnects and any(kind.__name__ in _BROKEN_CONNECTIONS for kind in type(error).__mro__)
            wait = max(usual, _wait_asked_for(error))
            if not (is_broken or http_status(error) in _PASSING_STATUSES) or time.monotonic() + wait > deadline:
                raise
        time.sleep(wait)
    return request()


def _wait_asked_for(error: Exception) -> int:
    headers = getattr(getattr(error, "response", None), "headers", {})
    asked = re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    asked = asked or re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
    return int(asked[1]) + 1 if asked else 0
