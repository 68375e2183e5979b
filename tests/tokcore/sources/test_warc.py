import gzip
import os
import signal
import zlib
from importlib import metadata

import brotli
import pytest
import zstandard

import tokcore
from tests.crawls import DATE, compressed, page, record, response
from tests.support import AS_CLUSTER, files_in, manifest_of, texts_in, write
from tests.tokcore.sources.helpers import read, refusal
from tokcore.core.errors import TokcoreError
from tokcore.sources import extraction, html

HTML = "Content-Type: text/html\n"
PLAIN = page("Plant béans in May.").encode()
JAPANESE = "吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。"
RUSSIAN = "Все счастливые семьи похожи друг на друга, каждая несчастливая семья несчастлива по-своему."


def chunked(body):
    return b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (body[:40], body[40:], b""))


def test_chunks_and_compression_are_undone_even_if_the_headers_are_stale(tmp_path):
    chunks, zipped = "Transfer-Encoding: chunked\n", "Content-Encoding: gzip\n"
    forms = [
        ("", PLAIN),
        (chunks, chunked(PLAIN)),
        (zipped, gzip.compress(PLAIN)),
        (chunks + zipped, chunked(gzip.compress(PLAIN))),
        ("Content-Encoding: deflate\n", zlib.compress(PLAIN)),
        ("Content-Encoding: br\n", brotli.compress(PLAIN)),
        ("Content-Encoding: zstd\n", zstandard.compress(PLAIN)),
        (chunks + zipped, PLAIN),
        (chunks + zipped, gzip.compress(PLAIN)),
        ("Content-Encoding: UTF-8\n", PLAIN),
    ]
    records = [response(body, HTML + headers) for headers, body in forms]
    records += [response(PLAIN, ""), record(PLAIN, "resource", more=HTML)]
    records += [response(PLAIN, "Content-Type: text/plain\n", more="WARC-Identified-Payload-Type: text/html\n")]
    assert read(write(tmp_path / "a.warc.gz", compressed(records))).texts == ["Plant béans in May."] * len(records)


def test_charsets(tmp_path):
    cases = [
        (JAPANESE, "shift_jis", "Shift_JIS", ""),
        (JAPANESE, "iso2022_jp", "ISO-2022-JP", ""),
        (JAPANESE, "euc_jp", "", '<meta charset="euc-jp">'),
        (JAPANESE, "utf-16", "", ""),
        (JAPANESE, "utf-8-sig", "", ""),
        (RUSSIAN, "koi8-r", "koi8-r", '<meta charset="windows-1251">'),
        (RUSSIAN, "cp1251", "", '<meta http-equiv="Content-Type" content="text/html; charset=windows-1251">'),
        (RUSSIAN, "cp1251", "no-such", ""),
        (RUSSIAN, "utf-8", "", ""),
        ("“Café” costs 5 €", "cp1252", "iso-8859-1", ""),
    ]
    records = [
        response(page(text, meta).encode(codec), f"Content-Type: text/html; charset={named}\n" if named else HTML)
        for text, codec, named, meta in cases
    ]
    cut_in_a_character = (page(RUSSIAN, '<meta charset="utf-8">') + "<!-- я").encode()[:-1]
    found = read(write(tmp_path / "a.warc", b"".join([*records, response(cut_in_a_character)])))
    assert found.texts == [*(case[0] for case in cases), RUSSIAN]


DROPPED = [
    ("not_200", response(PLAIN, status="404 Not Found")),
    ("not_200", response(b"", "Location: /\n", status="301 Moved")),
    ("not_html", response(b"\x89PNG" + bytes(900_000), "Content-Type: image/png\n")),
    ("not_html", response(b"%PDF-1.4 hello")),
    ("not_html", record(b"20260301\nexample.org. 60 IN A 192.0.2.1", url="dns:x", more="Content-Type: text/dns\n")),
    ("revisit", record(b"HTTP/1.1 200 OK\r\n\r\n", "revisit")),
    ("bad_response", record(b"no status line")),
    ("bad_response", response(chunked(PLAIN)[:-30], HTML + "Transfer-Encoding: chunked\n")),
    ("page_too_large", response(page("a" * 900_000))),
    ("page_too_large", response(gzip.compress(b"<p>" + b"a" * 5_000_000), HTML + "Content-Encoding: gzip\n")),
    ("page_too_deep", response("<div>a" * 50_000)),
    ("empty", response("<html><script>go()</script></html>")),
]


def crawl():
    """Good pages lie between the others."""
    records = [record(b"software: a crawler\r\n", "warcinfo")]
    for number, (_, bad) in enumerate(DROPPED):
        good = response(page(f"Page {number}"), url=f"<http://example.org/{number}>")
        records += [record(b"GET / HTTP/1.1\r\n\r\n", "request"), good, record(b"a: b\r\n", "metadata"), bad]
    return records


def test_a_text_dataset_has_urls_and_dates_and_accounts_for_every_response(cli):
    write("crawl/a.warc.gz", compressed(crawl()))
    job = "--input", "crawl", "--tokenizer", "none", "--max-record-bytes", 500_000
    counts = cli("run", *job, "--output", "out", "--json").json["counts"]
    reasons = [reason for reason, _ in DROPPED]
    assert (counts["read"], counts["dropped"]) == (2 * len(DROPPED), {each: reasons.count(each) for each in reasons})
    assert list(tokcore.open_dataset("out")) == [
        {"text": f"Page {n}", "url": f"http://example.org/{n}", "date": DATE} for n in range(len(DROPPED))
    ]
    assert "the status is 301" in cli("inspect", "out", "--dropped", "not_200").out
    assert cli("preview", *job, "--json").json["counts"]["dropped"] == counts["dropped"]
    cli("verify", "out", "--sample", 5)
    cli("run", *job, "--output", "cluster", *AS_CLUSTER)
    assert files_in("cluster", "train/*") == files_in("out", "train/*")


def test_a_page_that_a_step_dropped_is_found_again(cli):
    write("unnamed", b"".join([*crawl()[:9], response(page("Odd"), url="http://example.org/caf\udce9"), *crawl()[:5]]))
    cli("run", "--input", "unnamed", "--keep-field", "url", "--min-words", 2, "--output", "out")
    assert texts_in("out") == ["Page 0", "Page 1", "Page 0"]
    assert "Odd" in cli("inspect", "out", "--dropped", "too_few_words").out
    assert read("unnamed", keep_field=("url",))["url"][2] == "http://example.org/caf%E9"


def test_a_cut_file_is_an_error(tmp_path):
    whole = response(PLAIN)
    for size in range(1, len(whole), 9):
        assert "truncated or damaged WARC" in refusal(write(tmp_path / "a.warc", whole + whole[:size]))
    assert "truncated or damaged gzip" in refusal(write(tmp_path / "a.warc.gz", compressed([whole, whole])[:-5]))


@pytest.fixture
def installed(monkeypatch):
    """Versions to report in place of the real ones. None stands for a missing package."""
    versions, real = {}, metadata.version

    def version(name):
        if versions.get(name, "") is None:
            raise metadata.PackageNotFoundError(name)
        return versions.get(name) or real(name)

    monkeypatch.setattr(metadata, "version", version)
    yield lambda **changed: (versions.update(changed), extraction.with_versions.cache_clear())
    extraction.with_versions.cache_clear()


def test_the_extractor_and_its_version_define_the_dataset(cli, installed):
    job = "run", "--input", write("a.warc", response(PLAIN)), "--output"
    cli(*job, "out")
    assert manifest_of("out")["options"]["extractor"] == f"resiliparse {metadata.version('resiliparse')}"
    assert "now trafilatura" in cli(*job, "out", "--extractor", "trafilatura", code=1).err
    assert "one of resiliparse, trafilatura" in cli(*job, "out", "--extractor", "soup", code=2).err
    installed(resiliparse="99")
    assert "now resiliparse 99" in cli(*job, "out", code=1).err
    installed(resiliparse=None)
    for runner in ([], AS_CLUSTER):
        assert "pip install '.[html]'" in cli(*job, "new", *runner, code=2).err
    assert not os.path.exists("new")


@pytest.mark.slow
def test_trafilatura(tmp_path):
    import trafilatura

    pages = [page(f"{RUSSIAN} {number}</p><p>" * 9) for number in (1, 1, 1, 1, 2)]
    found = read(write(tmp_path / "a.warc", b"".join(map(response, pages))), extractor="trafilatura")
    assert found.texts == [trafilatura.extract(each, favor_precision=True) for each in pages]


# The helper processes import this in place of trafilatura.
FAULTY = """
import ctypes, os, signal, time

def extract(html, **options):
    word = html[3:]
    if word == "raise":
        raise RecursionError
    if word == "crash":
        ctypes.string_at(0)
    if word == "stall":
        sum(iter(int, 1))
    if word == "wait":
        time.sleep(0.5)
    if word == "killed" or (word == "once" and not os.path.exists(__file__ + ".seen")):
        open(__file__ + ".seen", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    print(word)
    return word
"""


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path / "fake/trafilatura.py", FAULTY).parent)
    monkeypatch.setitem(html.EXTRACTORS, "trafilatura", html.EXTRACTORS["trafilatura"]._replace(cpu_seconds=0.2))
    extraction.close_helpers()
    yield lambda *words: write(tmp_path / "a.warc", b"".join(response(f"<p>{word}") for word in words))
    extraction.close_helpers()


def test_a_page_that_breaks_or_stalls_the_extractor_costs_only_itself(cli, faulty):
    path = faulty("crash", "a", "raise", "b", "stall", "wait", "once", "c", "crash")
    counts = cli("run", "--input", path, "--extractor", "trafilatura", "--output", "out", "--json").json["counts"]
    assert texts_in("out") == ["a", "b", "wait", "once", "c"]
    assert counts["dropped"] == {"extractor_failed": 3, "extractor_stalled": 1}


def test_no_page_is_blamed_when_the_machine_kills_a_helper(faulty):
    assert read(faulty("a"), extractor="trafilatura").texts == ["a"]
    os.kill(extraction._idle["trafilatura"][0]._process.pid, signal.SIGKILL)
    assert read(faulty("b"), extractor="trafilatura").texts == ["b"]
    with pytest.raises(TokcoreError, match="ended twice"):
        read(faulty("a", "killed"), extractor="trafilatura")


def test_several_helpers_share_one_file_and_keep_its_order(cli, small_units):
    extraction.close_helpers()
    write("a.warc.gz", compressed(response(page(f"Page {number}")) for number in range(40)))
    cli("run", "--input", "a.warc.gz", "--workers", 3, "--output", "out")
    assert texts_in("out") == [f"Page {number}" for number in range(40)]
    assert len(extraction._idle["resiliparse"]) == 3
