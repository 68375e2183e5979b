"""From a crawl to clean text, beside datatrove and a bare script. It needs real pages, so `make bench` leaves it out.

python -m tests.benchmarks.crawl PAGES --peers .venv-peers/bin/python

PAGES is a folder of WARC files, or of .html or .html.gz files, such as `html` in GitHub's repository
scrapinghub/article-extraction-benchmark. They are repeated until there are enough.
"""

import argparse
import gzip
import json
import random
import shutil
import string
import sys
from itertools import cycle, islice
from pathlib import Path

from tests.benchmarks.filters import CHAIN
from tests.benchmarks.rows import Bench, peer, tokcore
from tests.benchmarks.timing import OUT, Contender, run_once
from tests.crawls import record, response

FILES = 4
TO_TEXT = ("--tokenizer", "none", "--format", "jsonl", "--json")


def responses_in(folder):
    """Each as a gzip member, as Common Crawl stores it."""
    for path in sorted(folder.iterdir()):
        if ".warc" in path.suffixes and ".wet" not in path.suffixes:
            from fastwarc.warc import ArchiveIterator, WarcRecordType

            for each in ArchiveIterator(str(path), WarcRecordType.response, parse_http=False):
                yield gzip.compress(record(each.reader.read(), url=each.headers["WARC-Target-URI"]), 6)
        elif ".html" in path.suffixes:
            html = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            # With the headers that datatrove looks for.
            more = f"WARC-Record-ID: <urn:{path.name}>\nWARC-Identified-Payload-Type: text/html\n"
            yield gzip.compress(response(html, url=f"https://{path.name[:20]}.example/", more=more), 6)


def fresh(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def crawl_of(bench, pages):
    folder, responses = fresh(bench.scratch / "crawl"), cycle(islice(responses_in(bench.corpus), pages))
    for number in range(FILES):
        with (folder / f"{number}.warc.gz").open("wb") as file:
            file.write(gzip.compress(record(b"part: %d" % number, "warcinfo")))
            file.writelines(islice(responses, pages // FILES))
    return folder


def counts_of(contender):
    return json.JSONDecoder().raw_decode(contender.printed[-1][contender.printed[-1].index("{") :])[0]["counts"]


def kept_by(contender):
    """A peer prints how many documents it wrote, last."""
    return int(contender.printed[-1].split()[-1])


def filtered(bench, scale):
    pages = round(4000 * scale)
    crawl, steps = crawl_of(bench, pages), [argument for call in CHAIN for argument in ("--step", call)]
    run_once(tokcore(crawl / "0.warc.gz", *TO_TEXT, *steps), bench.scratch / "out")  # It compiles the filters.
    ours = tokcore(crawl, *TO_TEXT, *steps, ids=None)
    alike = tokcore(crawl, *TO_TEXT, *steps, "--extractor", "trafilatura", ids=None, once=True)
    theirs = peer(bench.peers, "datatrove_warc", crawl, ids=None, once=True)
    bench.race(ours, alike, theirs)
    for work, each in ((f"{pages:,} pages to filtered text", ours), ("the same with trafilatura", alike)):
        yield (
            work,
            f"{each.seconds:.1f} s, {counts_of(each)['written']:,} kept",
            f"datatrove: {theirs.seconds:.1f} s, {kept_by(theirs):,} kept",
            f"{theirs.seconds / each.seconds:.1f}x as fast",
        )


def bare(bench, scale):
    pages = round(16_000 * scale)
    tenth = tokcore(crawl_of(bench, pages // 10), *TO_TEXT, ids=None, once=True)
    bench.race(tenth)
    crawl = crawl_of(bench, pages)
    ours, theirs = tokcore(crawl, *TO_TEXT, ids=None), peer(bench.peers, "resiliparse_script", crawl, ids=None)
    bench.race(ours, theirs)
    if abs(counts_of(ours)["written"] - kept_by(theirs)) > pages // 50:
        sys.exit(f"tokcore wrote {counts_of(ours)['written']:,} pages, and the script {kept_by(theirs):,}.")
    ratio = f"{ours.seconds / theirs.seconds:.2f}x its time"
    yield f"{pages:,} pages to text", f"{ours.seconds:.1f} s", f"resiliparse script: {theirs.seconds:.1f} s", ratio
    yield memory_row(ours, tenth)


def memory_row(whole, tenth):
    figures = f"{whole.megabytes:,.0f} MB", f"a tenth of the input: {tenth.megabytes:,.0f} MB"
    return "its largest process", *figures, f"{whole.megabytes / tenth.megabytes:.2f}x"


def texts_of(bench, megabytes):
    """The pages' texts, over and over. In each copy, four lines of five get a word that makes them new."""
    run_once(tokcore(crawl_of(bench, 200), *TO_TEXT), fresh(out := bench.scratch / "out"))
    pages = [json.loads(line)["text"] for path in sorted(out.glob("train/*")) for line in path.open()]
    folder, rng = fresh(bench.scratch / "texts"), random.Random(0)

    def varied(line):
        is_new = line.strip() and rng.random() < 0.8
        return f"{''.join(rng.choices(string.ascii_lowercase, k=7))} {line}" if is_new else line

    for number in range(FILES):
        with (folder / f"{number}.jsonl").open("w") as file:
            while file.tell() < megabytes * 1e6 / FILES:
                print(json.dumps({"text": "\n".join(map(varied, rng.choice(pages).split("\n")))}), file=file)
    source = fresh(bench.scratch / "dataset")
    run_once(tokcore(folder, *TO_TEXT), source)
    command = [sys.executable, "-m", "tokcore_beam", "export", source, "--dedup-lines", "--workers", 2, "--output", OUT]
    return folder, Contender(f"tokcore export of {megabytes:.0f} MB", command, None)


def lines(bench, scale):
    texts, ours = texts_of(bench, 60 * scale)
    theirs = peer(bench.peers, "datatrove_sentences", texts, ids=None, once=True)
    bench.race(ours, theirs)
    figures = f"{ours.seconds:.1f} s", f"datatrove's sentence dedup: {theirs.seconds:.1f} s"
    yield f"--dedup-lines on {60 * scale:.0f} MB", *figures, f"{theirs.seconds / ours.seconds:.1f}x as fast"
    larger = texts_of(bench, 600 * scale)[1]
    larger.once = True
    bench.race(larger)
    yield memory_row(larger, ours)


def domains(bench, scale):
    """A whole job on a few pages, so nearly all of it is starting and reading the list."""
    count, rng = round(5_000_000 * scale), random.Random(0)
    long, short = bench.scratch / "long.txt", bench.scratch / "short.txt"
    with long.open("w") as file:  # UT1's are 26 bytes long on average.
        file.writelines(
            f"{rng.randbytes(rng.randrange(4, 17)).hex()}.{rng.choice(['com', 'co.uk'])}\n" for _ in range(count)
        )
    short.write_text("example.com\n")
    crawl = crawl_of(bench, 8)
    ours, empty = (tokcore(crawl, *TO_TEXT, "--step", f"blocklist domains={each}", ids=None) for each in (long, short))
    bench.race(ours, empty)
    figures = [f"{each.seconds:.1f} s, {each.megabytes:,.0f} MB" for each in (ours, empty)]
    more = f"{ours.seconds - empty.seconds:.1f} s and {ours.megabytes - empty.megabytes:,.0f} MB more"
    yield f"a job with a list of {count:,} domains", figures[0], f"with one domain: {figures[1]}", more


ROWS = {each.__name__: each for each in (filtered, bare, lines, domains)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pages", type=Path)
    parser.add_argument("--peers", required=True, help="the Python of the environment that has the other tools")
    parser.add_argument("--scratch", type=Path, default=Path("build/bench-crawl"), help="a folder with room for 3 GB")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--scale", type=float, default=1, help="of every row's input")
    parser.add_argument("--repeats", type=int, default=1)
    given = parser.parse_args()
    given.scratch.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(given.scratch / "out", ignore_errors=True)
    print("| work | tokcore | beside | result |\n| --- | --- | --- | --- |", flush=True)
    for name in given.rows:
        for row in ROWS[name](Bench(given.peers, given.pages, given.scratch.resolve(), given.repeats), given.scale):
            print("| " + " | ".join(row) + " |", flush=True)
