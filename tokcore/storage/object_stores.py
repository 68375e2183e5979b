"""Requests to S3 and GCS that their fsspec clients do not offer, or only at the price of more requests or memory."""

import contextlib
import errno
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from tokcore.core.errors import StorageError
from tokcore.storage.clients import explained, filesystem, is_directory_bucket, patiently, service_of

Entry = tuple[str, Mapping[str, Any]]
_KEYS_A_DELETE = 1000  # S3's limit.
_BODY_ATTEMPTS = 5


def list_objects(folder: str, prefix: str, start: str, end: str | None) -> Iterator[Entry]:
    """Each object whose name below `folder` begins with `prefix`, and its details under the keys that `info` uses.

    S3 and GCS leave out most names before `start`, and all from `end` on. They are listed a page at a time, since
    fsspec's own listing holds a kilobyte or two for every object until the last page.
    """
    store = filesystem(folder)
    # The Hub's client takes `models/` in a path, but leaves it out of the names that it lists.
    above = store._strip_protocol(folder.replace("hf://models/", "hf://", 1)).rstrip("/") + "/"
    if service := service_of(folder):
        bucket, _, above = above.partition("/")
        listed = above if is_directory_bucket(folder) else above + prefix
        pages = _s3_pages if service == "s3" else _gcs_pages
        found = pages(store, bucket, listed, start and above + start, end and above + end)
    else:
        found = _beginning_with(store, folder, above + prefix) if prefix else _all_below(store, folder)
    return ((name.removeprefix(above), info) for name, info in found if name.startswith(above + prefix))


def _beginning_with(store: Any, folder: str, beginning: str) -> Iterator[Entry]:
    for info in patiently(partial(store.ls, folder, detail=True)):
        if info["type"] == "file":
            yield info["name"], info
        elif info["type"] == "directory" and info["name"].startswith(beginning):
            yield from _all_below(store, info["name"])


def _all_below(store: Any, folder: str) -> Iterator[Entry]:
    found = patiently(partial(store.find, folder, detail=True))
    return ((name, info) for name, info in found.items() if info["type"] == "file")


def _s3_pages(store: Any, bucket: str, prefix: str, start: str, end: str | None) -> Iterator[Entry]:
    after = {"StartAfter": start[:-1]} if start[:-1] else {}  # S3 can only start after a name, and knows no end.
    while True:
        page = store.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, **store.req_kw, **after)
        for each in page.get("Contents", ()):
            if end is not None and each["Key"] >= end:
                return
            yield each["Key"], each | {"size": each["Size"]}
        if not page.get("IsTruncated"):
            return
        after = {"ContinuationToken": page["NextContinuationToken"]}


def _gcs_pages(store: Any, bucket: str, prefix: str, start: str, end: str | None) -> Iterator[Entry]:
    wanted, token = {"prefix": prefix or None, "startOffset": start or None, "endOffset": end}, None
    while True:
        page = store.call("GET", "b/{}/o", bucket, pageToken=token, json_out=True, **wanted)
        yield from ((each["name"], each) for each in page.get("items", ()))
        if not (token := page.get("nextPageToken")):
            return


def fetch_from_s3(url: str, start: int, stop: int) -> tuple[bytes, str | None]:
    """The bytes, and the version of the object that they came from."""
    from fsspec.asyn import sync

    store = filesystem(url)
    bucket, key, version = store.split_path(url)
    wanted = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}", **store.req_kw}

    async def fetch(attempts: int) -> tuple[bytes, str | None]:
        # fsspec gives a method's asynchronous form a leading underscore. One trip to its thread is cheaper than two.
        answer = await store._call_s3("get_object", **wanted, **({"VersionId": version} if version else {}))
        try:
            with contextlib.closing(answer["Body"]):
                return await answer["Body"].read(), answer.get("ETag")
        except Exception:  # The client repeats a request, but not an answer that breaks off.
            if attempts == 1:
                raise
        return await fetch(attempts - 1)

    return sync(store.loop, fetch, _BODY_ATTEMPTS)


def fetch_from_gcs(url: str, start: int, stop: int) -> tuple[bytes, str | None]:
    """The bytes as they are stored, which is what sizes count. A gzip-encoded object would otherwise be inflated."""
    store = filesystem(url, session_kwargs={"auto_decompress": False})
    asked = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "gzip"}
    headers, data = store.call("GET", store.url(url), headers=asked)
    return data, headers.get("x-goog-generation")


def copy_object(source: str, target: str) -> None:
    store = filesystem(target)
    if service_of(target) == "s3":
        (from_bucket, from_key, _), (bucket, key, _) = store.split_path(source), store.split_path(target)
        try:
            # s3fs would first ask for the size, to learn whether it must copy in parts.
            store.call_s3("copy_object", Bucket=bucket, Key=key, CopySource={"Bucket": from_bucket, "Key": from_key})
            return
        except (FileNotFoundError, PermissionError):
            raise
        except Exception:
            pass  # Too large or too slow for one request.
    try:
        store.cp_file(source, target)
    except NotImplementedError:  # A zonal bucket of GCS has no copying, only moving.
        store.mv_file(source, target)


def create_object(url: str, data: bytes) -> None:
    """Raises FileExistsError if there is one already. Of two callers at once, only one succeeds."""
    with explained("write", url):
        try:
            filesystem(url).pipe_file(url, data, mode="create")
        except OSError as error:
            answer = getattr(error.__cause__, "response", {}) if service_of(url) == "s3" else {}
            code = answer.get("Error", {}).get("Code")
            if code in ("PreconditionFailed", "412", "ConditionalRequestConflict"):
                raise FileExistsError(url) from error
            if error.errno == errno.ENOSYS or (code and "if-none-match" in str(error).lower()):
                raise StorageError(
                    f"Cannot write {url}: the store refuses a conditional write (If-None-Match), which keeps two runs "
                    "out of one output. Upgrade the store, or give another --output and copy the dataset afterwards."
                ) from error
            raise


def remove_objects(urls: list[str]) -> None:
    """Deletes many objects in few requests. Each that is left gets its own, which raises the cause if it fails too."""
    store = filesystem(urls[0])
    for url in _left_by_s3(store, urls) if service_of(urls[0]) == "s3" else _left_by_rm(store, urls):
        with contextlib.suppress(FileNotFoundError), explained("delete", url):
            store.rm_file(url)


def _left_by_s3(store: Any, urls: list[str]) -> list[str]:
    """Deletes what it can, and gives the rest. S3 answers 200 and lists its failures, which s3fs's `rm` ignores."""
    bucket = store.split_path(urls[0])[0]
    by_key = {store.split_path(url)[1]: url for url in urls}
    keys, left = [{"Key": key} for key in by_key], list[str]()
    for start in range(0, len(keys), _KEYS_A_DELETE):
        batch = {"Objects": keys[start : start + _KEYS_A_DELETE], "Quiet": True}
        answer = store.call_s3("delete_objects", Bucket=bucket, Delete=batch)
        left += [by_key[each["Key"]] for each in answer.get("Errors", ())]
    return left


def _left_by_rm(store: Any, urls: list[str]) -> list[str]:
    """Deletes what it can in one call, and gives the URLs that may be left."""
    if not any(character in url for url in urls for character in "*?["):  # `rm` would take that for a pattern.
        with contextlib.suppress(FileNotFoundError):  # One was gone already, and the others may still be there.
            store.rm(urls)
            return []
    return urls
