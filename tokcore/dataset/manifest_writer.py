"""Turns a manifest into JSON: one file, or a short one with pages."""

from collections.abc import Iterator, Sequence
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
    return b"".join(_json_parts(manifest))


def _json_parts(manifest: Manifest) -> Iterator[bytes]:
    """Indented, but with a line for each file, shard or page."""
    empty: dict[str, Any] = {key: [] for key in (*LISTS, "by_input")}
    head = msgspec.to_builtins(msgspec.structs.replace(manifest, pages=None, **empty))
    head = {key: value for key, value in head.items() if key not in (*empty, "pages")}
    if not manifest.fixed_names:
        del head["fixed_names"]
    yield msgspec.json.format(msgspec.json.encode(head), indent=2).removesuffix(b"\n}")
    # A paged manifest lacks the keys, so that a script that expects them fails rather than find no shards.
    for key in ("by_input",) if manifest.pages else ("other_files", "drop_lists", "by_input", "inputs", "shards"):
        if (entries := getattr(manifest, key)) or key not in ("drop_lists", "by_input"):
            yield b","
            yield from _list_json(key, entries, b"\n  ")
    if manifest.pages:
        yield b',\n  "pages": {'
        for number, (key, entries) in enumerate(msgspec.structs.asdict(manifest.pages).items()):
            if number:
                yield b","
            yield from _list_json(key, entries, b"\n    ")
        yield b"\n  }"
    yield b"\n}\n"


def _list_json(key: str, entries: Sequence[Any], indent: bytes) -> Iterator[bytes]:
    yield indent + f'"{key}": ['.encode()
    for start in range(0, len(entries), 1000):
        lines = (indent + b"  " + msgspec.json.encode(entry) for entry in entries[start : start + 1000])
        yield (b"," if start else b"") + b",".join(lines)
    yield indent + b"]" if entries else b"]"
