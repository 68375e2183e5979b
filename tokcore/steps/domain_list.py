"""A list of domains and URLs: the forms in which people have one, and a set that holds millions of entries.

An entry is a host in lower-case ASCII, or such a host with a path. Hosts in records are spelt in the same way.
"""

import os
import posixpath
import re
import tempfile
import unicodedata
import weakref
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

import idna
import numpy as np
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.errors import UsageError
from tokcore.core.ragged import Ragged, find_byte
from tokcore.sources.lines import Lines
from tokcore.sources.side_files import streamed_lines

LONGEST_HOST = 253
# Both Arrow and Python run this. As for a browser, a backslash is a slash, and the last @ ends the user's name.
URL = r"^\s*(?P<scheme>(?:[a-zA-Z][a-zA-Z0-9+.-]*:)?[/\\]{2,})?(?:[^/\\?#]*@)?(?P<host>\[[^\]]*\]|[^/\\?#:\s]*)"

_LONGEST_LINE = 1 << 16
_MOST_PATTERNS = 1000
_OFFSET_BITS = 32
_OFFSET = np.uint64(2**_OFFSET_BITS - 1)

_PLAIN = r"^[a-z0-9_-]+(\.[a-z0-9_-]+)+\n$"
# What the usual kinds of list put around a plain domain, so that their lines need not be read one by one.
# Each comes with one of its bytes, whose absence is far quicker to see.
_WRAPPINGS = (
    *((b" ", each) for each in (b"\n0.0.0.0 ", b"\n127.0.0.1 ")),
    *((b"\t", each) for each in (b"\n0.0.0.0\t", b"\n127.0.0.1\t")),
    (b"|", b"\n||"),
    (b"^", b"^\n"),
    (b"*", b"\n*."),
    (b".", b"\n."),
)
_COMMENT = re.compile(r"[#!;].*|//\s.*|\[(adblock|ublock|adguard|autoproxy).*\]")
_TRAILING_COMMENT = re.compile(r"\s#.*|^([\w.\s:-]+)#(?![#@?$%]).*")  # Adblock's `site##element` is none.
_HEADERS = ("domain", "domains", "host", "hosts", "hostname", "name", "site", "sites", "website", "url", "urls")
_HOSTS_LINE = re.compile(r"(?:\d{1,3}(?:\.\d{1,3}){3}|[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*(?:%\w+)?)\s+(.*)")
_ADBLOCK = re.compile(r"\|\|([^$^|]+)\^?\|?(?:\$(?:important|all|doc|document))?")
_DNSMASQ = re.compile(r"(?:address|local)=/([^/]+)/[0-9a-f.:#]*|server=/([^/]+)/")
_ENTRY = re.compile(URL + r"(?::\d*)?(?P<path>[/?][^\s*]*)?")
_ADDRESS_RANGE = re.compile(r"[\d.]+/\d\d?")
_HOST = re.compile(r"[a-z0-9_*-]+(\.[a-z0-9_*-]+)*|\[[0-9a-f:.]+\]")


def spelt_host(host: str) -> str:
    """In punycode, as a browser would ask for it."""
    host = unquote(host).lower()
    if not host.isascii():
        try:
            labels = idna.uts46_remap(host, std3_rules=False).split(".")
        except idna.IDNAError:
            labels = host.split(".")
        host = ".".join(each if each.isascii() else "xn--" + each.encode("punycode").decode() for each in labels)
    return host.strip(".")


def spelt_path(path: str) -> str:
    """As a browser would ask for it, but in lower case, as UT1's lists have it."""
    path, *rest = re.split("([?#])", path, maxsplit=1)
    path = posixpath.normpath("/" + unquote(path).replace("\\", "/").lstrip("/")) + unquote("".join(rest))
    return "/" + unicodedata.normalize("NFC", path).lower().replace("\n", " ").strip("/")


class DomainList:
    """Memory holds eight bytes an entry: a part of its hash, and its place in a temporary file that has its bytes.

    A hash only says where to look, so there are no false hits, and it does not matter that Python's differ by process.
    """

    def __init__(self, path: str, shown: str) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.longest_url = 0  # 0 if no entry has a path.
        self._shown, self._has_a_domain = shown, False
        self._patterns: dict[str, None] = {}
        slots = bytearray()
        for lines in streamed_lines(path, shown, _LONGEST_LINE):
            slots += self._stored(self._entries(lines)).data
        if not self._has_a_domain:
            raise UsageError(f"{shown} lists no domain. Check the file. For a top-level domain, write *.xxx.")
        self._slots = np.frombuffer(slots, np.uint64)
        self._slots.sort()

    @property
    def pattern(self) -> str | None:
        """Matches the hosts of the entries that have a wildcard inside."""
        return rf"(^|\.)({'|'.join(self._patterns)})$" if self._patterns else None

    def has(self, entries: Sequence[bytes]) -> np.ndarray:
        keys, found = _keys(entries), np.zeros(len(entries), bool)
        starts, stops = self._slots.searchsorted(keys), self._slots.searchsorted(keys | _OFFSET, "right")
        for row in np.flatnonzero(starts < stops).tolist():
            line, places = entries[row] + b"\n", (int(slot & _OFFSET) for slot in self._slots[starts[row] : stops[row]])
            found[row] = any(os.pread(self._file.fileno(), len(line), place) == line for place in places)
        return found

    def _stored(self, data: bytes) -> np.ndarray:
        """`data` has a line for each entry. Gives their slots."""
        places = np.concatenate([[0], find_byte(data, ord("\n")) + 1])[:-1] + self._file.tell()
        with storage.explained("write", "a temporary file"):
            self._file.write(data)
            self._file.flush()
        if self._file.tell() >> _OFFSET_BITS:
            raise UsageError(f"{self._shown} has over 4 GiB of entries. Split it, and give each part a step.")
        return _keys(data.split(b"\n")[:-1]) | places.astype(np.uint64)

    def _entries(self, lines: Lines) -> bytes:
        data = b"\n" + lines.data.lower()
        for mark, wrapping in _WRAPPINGS:
            data = data.replace(wrapping, b"\n") if mark in data else data
        bare = Ragged(np.frombuffer(data, np.uint8)[1:], find_byte(data, ord("\n"))).to_bytes()
        is_plain = pc.match_substring_regex(bare, _PLAIN)
        self._has_a_domain |= bool(is_plain.true_count)
        others = np.flatnonzero(pc.invert(is_plain)).tolist()
        read = (entry for row in others for entry in self._entries_on(lines.line(row), lines.first + row))
        return Ragged.from_bytes(bare.filter(is_plain)).values.tobytes() + "".join(f"{e}\n" for e in read).encode()

    def _entries_on(self, raw: bytes, number: int) -> Iterator[str]:
        line = raw.decode(errors="replace").strip(" \t\xa0\ufeff\u200b").lower()  # A comment may be in any encoding.
        if _COMMENT.fullmatch(line):
            return
        # A spreadsheet adds empty cells and quotes.
        line = _TRAILING_COMMENT.sub(r"\1", line).rstrip(" \t,;").strip("\"'").strip()
        if not line or (number == 1 and line in _HEADERS):
            return
        if hosts := _HOSTS_LINE.fullmatch(line):
            names = [name for name in hosts[1].split() if "." in name]  # The others are the machine's own.
        elif rule := _ADBLOCK.fullmatch(line) or _DNSMASQ.fullmatch(line):
            names = [rule[rule.lastindex or 0]]
        else:
            names = [line]
        for name in names:
            self._has_a_domain |= "." in name or name != line
            yield from self._entries_for(name, number)

    def _entries_for(self, name: str, number: int) -> Iterator[str]:
        parts = _ENTRY.fullmatch(name.removesuffix("/*"))
        host = spelt_host(parts["host"][: 4 * LONGEST_HOST]).removeprefix("*.") if parts else ""
        is_odd = "\ufffd" in name or "##" in name or "#@#" in name or _ADDRESS_RANGE.fullmatch(name)
        if not parts or is_odd or ("@" in name.partition("/")[0]) or not _HOST.fullmatch(host) or not host.strip("*."):
            raise self._refusal(number, _fault_of(name))
        path = spelt_path(parts["path"] or "")
        if "*" in host:
            self._patterns[".*".join(re.escape(part) for part in host.split("*"))] = None
            if path != "/" or len(self._patterns) > _MOST_PATTERNS:
                raise self._refusal(number, f"only {_MOST_PATTERNS:,} domains, and no URL, may have a * inside")
        elif path == "/":
            yield host
        else:
            self.longest_url = max(self.longest_url, len(host + path))
            yield from (host + "/", host + path)  # The first says that the host has some.

    def _refusal(self, number: int, fault: str) -> UsageError:
        return UsageError(f"{self._shown}, line {number}: {fault}. Mend the line, or delete it.")


def _fault_of(name: str) -> str:
    if "\ufffd" in name:
        return "this is not UTF-8"
    if re.search(r"^@@|^\||#[@?$]?#|[$^]|^/", name):
        return "this rule is an exception, a pattern or has a condition, and so does not block a whole domain"
    if _ADDRESS_RANGE.fullmatch(name):
        return "this is a range of addresses, but pages are known by their hosts' names"
    return "this is not one domain or URL"


def _keys(entries: Sequence[bytes]) -> np.ndarray:
    return np.fromiter(map(hash, entries), np.int64, len(entries)).view(np.uint64) & ~_OFFSET
