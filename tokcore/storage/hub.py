"""Files in a repository on the Hugging Face Hub. A branch moves, so they are listed and read at one commit."""

import re
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from tokcore.core.errors import InputError
from tokcore.storage.clients import explained, http_status, patiently

_URL = re.compile(
    r"hf://(?!buckets/)(?:(dataset|model|space)s/)?+([^/@]+/[^/@]+)"
    r"(?:@(refs/convert/[^/]+|refs/pr/\d+|[^/]+))?(?=/|\Z)"
)
_TIMEOUT_SECONDS = 30
_REFUSED = (401, 403, 404)
_EXPIRED = (400, *_REFUSED, 410)  # What a signed address may give once it has run out.


class Repository(NamedTuple):
    kind: str
    name: str
    revision: str | None


def split_url(url: str) -> tuple[Repository, str] | None:
    """The repository, and the rest of the URL from its slash on. None unless it is in a repository on the Hub."""
    if not (match := _URL.match(url)):
        return None
    return Repository(match[1] or "model", match[2], match[3] and unquote(match[3])), url[match.end() :]


def at_commit(url: str, commit: str | None) -> str:
    if not (commit and (parts := split_url(url))):
        return url
    (kind, name, _), rest = parts
    return f"hf://{'' if kind == 'model' else kind + 's/'}{name}@{commit}{rest}"


def spelled_as(model: str, url: str) -> str:
    """Undoes `at_commit`: `url`, with its repository and revision written as the URL `model` has them."""
    wanted, found = _URL.match(model), _URL.match(url)
    assert wanted and found
    return wanted[0] + url[found.end() :]


def latest_commit(repository: Repository, url: str) -> str:
    """`url` is for messages."""
    if found := _info(repository, url):
        return str(found.sha)
    kind, name, revision = repository
    hint = " A dataset's URL begins with hf://datasets/." if kind == "model" else ""
    at = f" at {revision}" if revision else ""
    raise InputError(
        f"No input files at {url}: the Hub shows no {kind} {name}{at}. "
        f"Check the name, and set HF_TOKEN if it is private.{hint}"
    )


def needs_own_token(url: str) -> bool:
    """Whether this machine has a token, without which the Hub would not give the files."""
    from huggingface_hub import get_token

    if not (parts := split_url(url)) or not get_token():
        return False
    found = _info(parts[0]._replace(revision=None), url, token=False)
    return found is None or bool(found.gated)


def _info(repository: Repository, url: str, token: bool | None = None) -> Any:
    """What the Hub says of a repository. None if it shows no such repository."""
    from huggingface_hub import repo_info

    kind, name, revision = repository
    ask = partial(repo_info, name, revision=revision, repo_type=kind, token=token, timeout=_TIMEOUT_SECONDS)
    with explained("read", url):
        try:
            return patiently(ask)
        except Exception as error:
            if http_status(error) in _REFUSED:
                return None
            raise


class HubFile:
    """Fetches ranges of one file.

    The Hub limits requests to itself, but not to the content network to which it redirects readers of large files. So
    a file that takes several requests is looked up only once.
    """

    def __init__(self, repository: Repository, name: str, size: int) -> None:
        from huggingface_hub import hf_hub_url

        self._url = hf_hub_url(repository.name, name, repo_type=repository.kind, revision=repository.revision)
        self._size, self._location = size, ""

    def fetch(self, start: int, stop: int) -> tuple[bytes, None]:
        """Gives no version, since a file at a commit cannot change."""
        try:
            return patiently(partial(self._fetch, start, stop)), None
        except Exception as error:
            if http_status(error) == 404:
                raise FileNotFoundError(self._url) from error
            raise

    def _fetch(self, start: int, stop: int) -> bytes:
        from huggingface_hub import get_hf_file_metadata

        if self._location:
            try:
                return self._get(self._location, start, stop)
            except Exception as error:
                if http_status(error) not in _EXPIRED:
                    raise
        if stop - start == self._size:
            return self._get(self._url, start, stop)
        # The library would ask for Xet's own answer, which has no address to fetch ranges from.
        self._location = get_hf_file_metadata(self._url, timeout=_TIMEOUT_SECONDS, headers={"Accept": "*/*"}).location
        return self._get(self._location, start, stop)

    def _get(self, url: str, start: int, stop: int) -> bytes:
        from huggingface_hub import constants
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

        is_the_hub = urlsplit(url).netloc == urlsplit(self._url).netloc  # No other host may see the token.
        headers = build_hf_headers(token=None if is_the_hub else False)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        # The library's own retries would print the signed address, with which anyone can read a private file.
        answer = get_session().get(url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        hf_raise_for_status(answer)
        return answer.content
