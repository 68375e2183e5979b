"""Files on a local disk or in an object store, by path or URL."""

# ruff: noqa: F401
from tokcore.storage.clients import (
    EXTRAS,
    explained,
    filesystem,
    is_remote,
    may_be_missing,
    service_of,
    without_secrets,
)
from tokcore.storage.files import (
    Draft,
    Stat,
    absolute,
    copy_cheaply,
    for_each,
    iter_between,
    iter_files,
    iter_objects,
    link_target,
    list_files,
    lists_ranges,
    modified,
    move,
    open_read,
    read_bytes,
    read_lines,
    remove,
    remove_all,
    sha256_of,
    stat,
    sync_folder,
    write_file,
)
from tokcore.storage.object_stores import create_object
from tokcore.storage.ranges import RangedFile, open_ranges, reading_ahead
