"""Lists a range of names, so that several workers can each list a part of one large folder."""

from collections.abc import Iterator
from itertools import takewhile

from tokcore.storage.clients import explained, filesystem, is_directory_bucket, service_of
from tokcore.storage.files import Stat, iter_files
from tokcore.storage.object_stores import _gcs_pages, _s3_pages


def iter_between(folder: str, start: str, end: str | None) -> Iterator[tuple[str, Stat]]:
    """As `iter_files`, from the relative path `start` to just before `end`. Not every store can skip the others."""
    found = _objects(folder, start, end) if lists_ranges(folder) else iter_files(folder)
    return ((name, stat) for name, stat in found if start <= name and (end is None or name < end))


def lists_ranges(folder: str) -> bool:
    return bool(service_of(folder)) and not is_directory_bucket(folder)


def _objects(folder: str, start: str, end: str | None) -> Iterator[tuple[str, Stat]]:
    store = filesystem(folder)
    bucket, _, above = (store._strip_protocol(folder).rstrip("/") + "/").partition("/")
    with explained("list", folder):
        if service_of(folder) == "s3":
            # S3 starts only after a name, and knows no end.
            found = _s3_pages(store, bucket, above, **({"StartAfter": above + start[:-1]} if start[:-1] else {}))
            found = takewhile(lambda each: end is None or each[0] < above + end, found)
        else:
            found = _gcs_pages(store, bucket, above, startOffset=above + start or None, endOffset=end and above + end)
        for name, info in found:
            if not name.endswith("/"):
                yield name[len(above) :], Stat(int(info["size"]), "")
