#!/usr/bin/env python3
"""Build the benchmark corpus: 1 GB of real text from Debian packages, in which no document repeats.

Usage: make_corpus.py OUT        (needs apt-get and dpkg; run `apt-get update` first)

    OUT/docs/en-0000N-of-00008.jsonl     English, one {"text": ...} of about 4 KB a line
    OUT/docs/multi-0000N-of-00004.jsonl  German, Spanish, French, Japanese, Polish, Russian, Chinese
    OUT/docs/code-0000N-of-00002.jsonl   Python and Go
    OUT/lines/en-0000N-of-00008.txt      the English text again, one short line a record
    OUT/more/*.jsonl                     what fills those 214 MB of documents up to 1 GB

The text is dictionaries, manuals and source code, not web text. It stays out of the repository.
"""

import gzip
import hashlib
import html
import json
import re
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

PACKAGES = [
    "debian-handbook",
    "dict-foldoc",
    "dict-gcide",
    "dict-wn",
    "fortunes",
    "fortunes-de",
    "fortunes-es",
    "fortunes-ru",
    "fortunes-zh",
    "golang-1.19-src",
    "libpython3.11-stdlib",
    "linux-doc-6.1",
    "manpages-de",
    "manpages-es",
    "manpages-fr",
    "manpages-ja",
    "manpages-pl",
    "manpages-ru",
    "manpages-zh",
    "perl-doc",
    "python3.11-doc",
]
HELP_LANGUAGES = "ca cs da de el en-us es et eu fi fr gl hi hu id it ja km ko nl pl pt ru sl sv tr vi zh-cn zh-tw"
MORE_PACKAGES = [
    "dict-freedict-deu-eng",
    "dict-freedict-jpn-eng",
    "linux-source-6.1",
    "openjdk-17-source",
    *(f"libreoffice-help-{language}" for language in HELP_LANGUAGES.split()),
]
DOCUMENT_BYTES, FILE_BYTES, ALL_BYTES = 3800, 16_000_000, 1_000_000_000


def texts(root: Path, pattern: str) -> Iterator[tuple[str, str]]:
    for path in sorted(root.glob(pattern)):
        if path.is_file() and not path.is_symlink() and path.suffix != ".dat":
            data = path.read_bytes()
            if path.suffix in (".gz", ".dz"):
                data = gzip.decompress(data)
            yield str(path), data.decode("utf-8", "ignore").replace("\0", "").replace("\r", "")


def without_html(page: str) -> str:
    paragraphs = page.split('<div class="para">')[1:]
    return "\n\n".join(" ".join(html.unescape(re.sub("<[^>]+>", "", p)).split()) for p in paragraphs)


def without_roff(page: str) -> str:
    return re.sub(r"(?m)^[.'].*$|\\f[BIRP]|\\[&,/]", "", page).replace("\\-", "-")


def english(root: Path) -> Iterator[str]:
    yield from (t.replace("\n%\n", "\n\n") for _, t in texts(root, "fortunes/usr/share/games/fortunes/*"))
    yield from (re.sub(r"(?m)^[ \t]+", "", t) for _, t in texts(root, "dict-*/usr/share/dictd/*.dz"))
    yield from (t for p, t in texts(root, "*-doc*/**/_sources/**/*.txt") if "/translations/" not in p)
    yield from (t for _, t in texts(root, "perl-doc/**/*.pod"))
    yield from (without_html(t) for _, t in texts(root, "debian-handbook/**/en-US/*.html"))


def multilingual(root: Path) -> Iterator[str]:
    yield from (without_roff(t) for _, t in texts(root, "manpages-*/usr/share/man/**/*.gz"))
    yield from (t.replace("\n%\n", "\n\n") for _, t in texts(root, "fortunes-*/usr/share/games/**/*"))
    yield from (t for _, t in texts(root, "linux-doc*/**/_sources/translations/**/*.txt"))
    yield from (without_html(t) for p, t in texts(root, "debian-handbook/**/html/*/*.html") if "/en-US/" not in p)


def code(root: Path) -> Iterator[str]:
    for pattern in ("libpython3.11-stdlib/**/*.py", "golang-1.19-src/**/src/**/*.go"):
        for path, text in texts(root, pattern):
            if len(text) < 100_000 and not re.search(r"/vendor/|/testdata/|/z[^/]*$", path):
                yield text


def help_pages(root: Path) -> Iterator[str]:
    for _, page in texts(root, "libreoffice-help-*/**/text/**/*.html"):
        yield "\n\n".join(html.unescape(re.sub("<[^>]+>", "", p)) for p in re.findall(r"(?s)<p\b.*?</p>", page))


def dictionaries(root: Path) -> Iterator[str]:
    yield from (t for _, t in texts(root, "dict-freedict-*/usr/share/dictd/*.dz"))


def java_and_c(root: Path) -> Iterator[str]:
    with zipfile.ZipFile(next(root.glob("openjdk*/usr/lib/jvm/openjdk-17/**/src.zip"))) as archive:
        yield from (archive.read(each).decode(errors="ignore") for each in archive.infolist() if each.file_size < 1e5)
    with tarfile.open(next(root.glob("linux-source*/usr/src/linux-source*.tar.xz")), "r|xz") as archive:
        for each in archive:
            if each.isfile() and each.name.endswith(".c"):
                yield archive.extractfile(each).read().decode(errors="ignore")


def documents(sources: Iterable[str], most_bytes: float = ALL_BYTES) -> list[str]:
    """Join distinct paragraphs into documents, ordered by hash so that any shard is a fair sample."""
    seen: set[str] = set()
    finished: list[str] = []
    current: list[str] = []
    size = 0
    for source in sources:
        if len(finished) * DOCUMENT_BYTES > most_bytes:
            break
        for paragraph in re.split(r"\n\n+", source):
            if not paragraph.strip() or paragraph in seen:
                continue
            seen.add(paragraph)
            for line in (paragraph + "\n").split("\n"):
                current.append(line)
                size += len(line.encode()) + 1
                if size >= DOCUMENT_BYTES:
                    finished.append("\n".join(current))
                    current, size = [], 0
    return sorted(finished, key=lambda text: hashlib.sha256(text.encode()).digest())


def write_shards(folder: Path, name: str, suffix: str, records: list[str], count: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        part = records[index * len(records) // count : (index + 1) * len(records) // count]
        path = folder / f"{name}-{index:05d}-of-{count:05d}{suffix}"
        path.write_bytes("".join(record + "\n" for record in part).encode())


@contextmanager
def unpacked(packages: list[str]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        subprocess.run(["apt-get", "-qq", "download", *packages], cwd=root, check=True)
        for archive in root.glob("*.deb"):
            subprocess.run(["dpkg", "-x", archive, root / archive.name.split("_")[0]], check=True)
        yield root


def as_records(found: list[str]) -> list[str]:
    return [json.dumps({"text": text}, ensure_ascii=False) for text in found]


def write_docs(out: Path) -> None:
    with unpacked(PACKAGES) as root:
        for name, source, count in (("en", english, 8), ("multi", multilingual, 4), ("code", code, 2)):
            found = documents(source(root))
            write_shards(out / "docs", name, ".jsonl", as_records(found), count)
            if name == "en":
                lines = [line for text in found for line in text.split("\n") if line.strip()]
                write_shards(out / "lines", name, ".txt", lines, count)
            print(f"{name}: {len(found):,} documents, {sum(len(t.encode()) for t in found) / 1e6:.1f} MB")


def write_more(out: Path) -> None:
    room = ALL_BYTES - sum(path.stat().st_size for path in (out / "docs").iterdir())
    with unpacked(MORE_PACKAGES) as root:
        for name, source in (("help", help_pages), ("dictionaries", dictionaries), ("more-code", java_and_c)):
            records, size = [], 0
            for record in as_records(documents(source(root), room)):
                if size < room:
                    records.append(record)
                    size += len(record.encode()) + 1
            write_shards(out / "more", name, ".jsonl", records, size // FILE_BYTES + 1)
            print(f"{name}: {len(records):,} documents, {size / 1e6:.1f} MB as JSON")
            room -= size


def main(out: Path) -> None:
    if not any(out.glob("docs/code-00001-*")):
        write_docs(out)
    if not any(out.glob("more/more-code-*")):
        write_more(out)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
