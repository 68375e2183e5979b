import gzip
import random
from urllib.parse import urlsplit

import pyarrow as pa
import pytest

from tests.crawls import page, response
from tests.support import AS_CLUSTER, texts_in, write, write_jsonl
from tokcore.core.blocks import Block
from tokcore.core.counts import Counts
from tokcore.core.errors import UsageError
from tokcore.steps.loader import load_steps
from tokcore.steps.options import StepCall


@pytest.fixture
def blocked(tmp_path):
    def those_dropped(content, urls):
        [step] = load_steps([StepCall("blocklist", {"domains": write(tmp_path / "list", content)}, "")])
        block = Block(pa.record_batch({"url": pa.array(urls, pa.string())}), Counts())
        kept = set(step.set_up({})(block).records["url"].to_pylist())
        return [url for url in urls if url not in kept]

    return those_dropped


UNDER = [
    "http://bad.com",
    "HTTPS://A.b.BAD.com./x",
    "http://jo:p@ss@bad.com:8080/",
    "//bad.com?q",
    "www.bad.com/x",
    "bad.com:81",
    "http://b%61d.com#top",
    "http://ｂａｄ。com/",
    "http://bad.com\\@good.org/",
]
BESIDE = [
    "http://notbad.com",
    "http://not-bad.com",
    "http://bad.com.au/",
    "http://bad.community",
    "http://bad.com@good.org/",
    "http://bad.com:x@good.org/",
    "http://good.org/bad.com",
    "http://good.org?u=a@bad.com",
    "http://localhost:8000/",
    "http://[::1]/",
]


@pytest.mark.parametrize(
    "content",
    [
        "bad.com",
        "# Bad ones\r\n\r\n  BAD.com.  # since May\r\n",
        '\ufeffdomain,,\n"bad.com",,\n',
        "127.0.0.1 localhost\n::1 ip6-localhost\nfe80::1%lo0 localhost\n0.0.0.0 bad.com\n",
        "0.0.0.0\tother.net   bad.com#old\n",
        "*.bad.com\n",
        ".bad.com\n",
        "[Adblock Plus 2.0]\n! Title: bad ones\n||bad.com^\n",
        "||bad.com^$important\n",
        "address=/bad.com/0.0.0.0\n",
        "https://bad.com:443/\n",
        "bad.com/*\n",
        "b*d.com\n",
        "bad.com\n".encode("utf-16"),
        b"# caf\xe9\nbad.com\n",
        gzip.compress(b"bad.com\n", mtime=0),
    ],
)
def test_a_domain_and_its_subdomains_go_in_any_form_of_list(blocked, content):
    assert blocked(content, UNDER + BESIDE) == UNDER


def test_international_names_addresses_and_top_level_domains(blocked):
    urls = ["http://xn--bcher-kva.de", "http://www.BÜCHER.de", "http://пример.рф", "http://xn--fa-hia.de"]
    urls += ["http://192.0.2.1:80/", "http://[2001:DB8::1]:80/", "http://a.xxx"]
    others = ["http://bucher.de", "http://fass.de", "http://192.0.2.10", "http://xxx.org"]
    content = "Bu\u0308cher.de\nxn--e1afmkfd.xn--p1ai\nfaß.de\n192.0.2.1\n[2001:db8::1]\nxxx\n"
    assert blocked(content, urls + others) == urls


def test_a_listed_url_blocks_what_is_below_it_and_not_its_site(blocked):
    content = "host.org/~jo/bad/\nhost.org/view.php?id=7\nhost.org/caf%C3%A9\nhost.org/#!/jo\n"
    paths = ["/~jo/bad", "/%7Ejo/BAD/a.html", "/~jo/bad?x", "/view.php?id=7&p=2", "/café#top", "/#!/jo"]
    paths += ["/./~jo/bad", "/a/../~jo//bad", "/~jo/%2e/bad", "\\~jo\\bad", "/~jo/bad?back=/../.."]
    urls = [f"http://www.host.org:80{path}" for path in paths]
    others = [f"http://host.org{path}" for path in ("", "/", "/~jo", "/~jo/badger", "/view.php?id=70", "/a/~jo/bad")]
    assert blocked(content, [*urls, *others, "http://ghost.org/~jo/bad"]) == urls


@pytest.mark.parametrize("has_equal_hashes", [False, True])
def test_against_a_plain_model(blocked, monkeypatch, has_equal_hashes):
    monkeypatch.setattr("tokcore.sources.side_files.BLOCK_BYTES", 100)
    if has_equal_hashes:
        monkeypatch.setattr("tokcore.steps.domain_list.hash", lambda entry: len(entry) % 2 << 40, raising=False)
    rng = random.Random(1)
    names = [".".join(rng.choices(["a", "b", "ab", "ba", "a-b", "c"], k=rng.randint(2, 5))) for _ in range(500)]
    listed, urls = names[:40], [f"https://{name}/{rng.choice(names)}" for name in names]
    expected = [url for url in urls if any(f".{urlsplit(url).hostname}".endswith(f".{each}") for each in listed)]
    assert 100 < len(expected) < 400
    assert blocked("\n".join(listed), urls) == expected


@pytest.mark.parametrize(
    "line",
    [
        "@@||good.org^",
        "good.org##.advert",
        "good.org#@#.advert",
        "||good.org^$third-party",
        "/banner/*/img^",
        "a.com, b.com",
        "a.com b.com",
        "jo@good.org",
        "192.0.2.0/24",
        "*",
        "good.org/*/ads",
        "<html>",
        "caf\udce9.fr",
    ],
)
def test_a_line_in_doubt_is_refused(blocked, line):
    with pytest.raises(UsageError, match="list, line 3: "):
        blocked(f"# A list\nbad.com\n{line}\n".encode(errors="surrogateescape"), [])


@pytest.mark.parametrize(("content", "fault"), [("", "no domain"), ("casino\npoker", "no domain"), ("PK\3\4", "zip")])
def test_a_file_that_is_no_list_is_refused(blocked, content, fault):
    with pytest.raises(UsageError, match=fault):
        blocked(content, [])


def test_in_a_job(cli):
    write("list.txt", "bad.com\nhost.org/jo\n")
    urls = ["http://a.bad.com/", "http://host.org/jo/1", "http://host.org/", None, "n/a"]
    write_jsonl("in/a.jsonl", [{"text": str(url), "url": url} for url in urls])
    write("in/b.warc", b"".join(response(page("A page"), url=url) for url in urls[:3]))
    job = "run", "--input", "in", "--json", "--step"
    dropped = cli(*job, "blocklist domains=list.txt", "--output", "a").json["counts"]["dropped"]
    assert dropped == {"blocklist:domain": 2, "blocklist:url": 2, "blocklist:missing": 2}
    cli(*job, "blocklist domains=list.txt keep_missing=true", "--output", "b", *AS_CLUSTER)
    assert texts_in("b") == ["http://host.org/", "None", "n/a", "A page"]


def test_exclude_refuses_domains_against_urls(cli):
    write_jsonl("a.jsonl", [{"text": "a", "url": "http://good.org/"}, {"text": "b", "url": "https://a.org/1"}])
    job = "run", "--input", "a.jsonl", "--step", "exclude field=url ids=ids.txt", "--output", "out"
    write("ids.txt", "https://a.org/1\nbad.com\n")
    error = cli(*job, code=1).err
    assert "ids.txt, line 2" in error
    assert "blocklist domains=" in error
    write("ids.txt", "https://a.org/1\n")
    cli(*job)
    assert texts_in("out") == ["a"]
