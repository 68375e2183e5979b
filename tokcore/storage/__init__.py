"""Files on a local disk or in an object store, by path or URL."""

from tokcore.storage.between import iter_between, lists_ranges
from tokcore.storage.clients import EXTRAS, explained, filesystem, is_remote, service_of, without_secrets
from tokcore.storage.drafts import Draft, write_file
from tokcore.storage.files import (
    Stat,
    absolute,
    for_each,
    iter_files,
    iter_objects,
    list_files,
    modified_at,
    move,
    open_read,
    read_bytes,
    read_lines,
    remove,
    remove_all,
    sha256_of,
    stat,
    sync_folder,
)
from tokcore.storage.links import last_linked, link_target
from tokcore.storage.object_stores import create_object
from tokcore.storage.ranges import RangedFile, open_ranges, reading_ahead

__all__ = [
    "EXTRAS",
    "Draft",
    "RangedFile",
    "Stat",
    "absolute",
    "create_object",
    "explained",
    "filesystem",
    "for_each",
    "is_remote",
    "iter_between",
    "iter_files",
    "iter_objects",
    "last_linked",
    "link_target",
    "list_files",
    "lists_ranges",
    "modified_at",
    "move",
    "open_ranges",
    "open_read",
    "read_bytes",
    "read_lines",
    "reading_ahead",
    "remove",
    "remove_all",
    "service_of",
    "sha256_of",
    "stat",
    "sync_folder",
    "without_secrets",
    "write_file",
]
