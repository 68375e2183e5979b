"""Turns a manifest into JSON: one file, or a short one with pages."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import msgspec

from tokcore import storage
from tokcore.dataset import pages
from tokcore.dataset.manifest import LISTS, Manifest
from tokcore.dataset.pages import Page, Paged, Pages, write_page
from tokcore.shards.folder import Folder

MOST_UNPAGED_SHARDS = 10_000
_LAST_KEYS = ("other_files", "drop_lists", "by_input", "inputs", "shards")


def is_too_long(shards: int) -> bool:
    """Whether a manifest of so many shards keeps its lists in pages."""
    return shards > MOST_UNPAGED_SHARDS


def paged_if_large(folder: Folder, manifest: Manifest) -> Manifest:
    """Writes the pages of any list that has none yet."""
    if not manifest.pages and not is_too_long(len(manifest.shards)):
        return manifest
    lists = {name: _pages_of(folder, name, getattr(manifest, name)) for name in LISTS}
    sections = manifest.pages.sections if manifest.pages else []
    return manifest.with_pages(folder, Pages(manifest.receipt_files, sections=sections, **lists))


def _pages_of(folder: Folder, name: str, entries: Sequence[Any]) -> list[Page]:
    if isinstance(entries, Paged) and entries.folder.root == folder.root:
        return entries.pages
    size = pages.PAGE_ENTRIES
    parts = (entries[start : start + size] for start in range(0, len(entries), size))
    return list(chain(*storage.for_each(folder.root, partial(write_page, folder, name), parts)))


def json_of(manifest: Manifest) -> bytes:
    """Indented, but with a line for each file, shard or page."""
    empty: dict[str, Any] = {key: [] for key in _LAST_KEYS}
    head = msgspec.to_builtins(msgspec.structs.replace(manifest, pages=None, **empty))
    head = {key: value for key, value in head.items() if key not in (*_LAST_KEYS, "pages")}
    if not manifest.fixed_names:
        del head["fixed_names"]
    members = [msgspec.json.format(msgspec.json.encode(head), indent=2).removesuffix(b"\n}")]
    # A paged manifest lacks the keys, so that a script that expects them fails rather than find no shards.
    for key in ("by_input",) if manifest.pages else _LAST_KEYS:
        if (entries := getattr(manifest, key)) or key not in ("drop_lists", "by_input"):
            members.append(_list_json(key, entries, b"\n  "))
    if manifest.pages:
        lists = (_list_json(key, own, b"\n    ") for key, own in msgspec.structs.asdict(manifest.pages).items())
        members.append(b'\n  "pages": {%b\n  }' % b",".join(lists))
    members[-1] += b"\n}\n"
    return b",".join(members)


def _list_json(key: str, entries: Sequence[Any], indent: bytes) -> bytes:
    lines = b",".join(indent + b"  " + msgspec.json.encode(entry) for entry in entries)
    return b'%b"%b": [%b%b]' % (indent, key.encode(), lines, indent if entries else b"")
