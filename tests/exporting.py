"""Helpers for the tests of export."""

import random
from bisect import bisect_left, insort
from itertools import accumulate, pairwise

import tokcore
from tests.support import write_jsonl, write_lines
from tokcore.export.plan import Limits


def shrink(monkeypatch, most_pieces=5):
    """So that a few kilobytes take every path that terabytes do: many pieces, spills, and buckets cut again."""
    monkeypatch.setattr("tokcore_beam.jobs.export.LIMITS", Limits(2000, most_pieces, 6000, 2500))
    monkeypatch.setattr("tokcore.export.documents.BATCH_IDS", 700)


def make(cli, output, texts, *options):
    cli("run", "--input", write_lines(f"{output}.txt", texts), "--output", output, *_with_tokenizer(options))
    return output


def _with_tokenizer(options):
    return options if "--tokenizer" in options else ("--tokenizer", "bytes", *options)


def texts_of_lengths(lengths, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=length)) for length in lengths]


def packed_texts(dataset, split="train", encoding="utf-8"):
    """Each row's documents, for the byte tokenizer."""
    rows = []
    for row in tokcore.open_dataset(dataset, split):
        edges = pairwise([0, *accumulate(row["seq_lengths"].tolist())])
        rows.append([bytes((row["input_ids"][a:b] - 1).tolist()).decode(encoding) for a, b in edges])
    return rows


def best_fit_decreasing(lengths, size):
    """The textbook algorithm. Gives the room that each row has left."""
    rooms = []
    for length in sorted(lengths, reverse=True):
        place = bisect_left(rooms, length)
        insort(rooms, (rooms.pop(place) if place < len(rooms) else size) - length)
    return rooms


def pages(count, words=120, seed=0):
    """Texts that have next to nothing in common."""
    rng = random.Random(seed)
    vocabulary = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 7))) for _ in range(3000)]
    return [" ".join(rng.choices(vocabulary, k=words)) for _ in range(count)]


def make_of_records(cli, output, records, *options):
    cli("run", "--input", write_jsonl(f"{output}.jsonl", records), "--output", output, *_with_tokenizer(options))
    return output


def drops_of(cli, dataset, reason):
    return cli("inspect", dataset, "--dropped", reason, "--limit", 0, "--json").json["dropped"]


EVERY_SELECTOR = (
    *("web", "books", "--dedup", "--near-dedup", "--decontaminate", "items.txt"),
    *("--weights", "1,1", "--tokens", 12000, "--max-epochs", 3, "--shuffle", 1, "--pack", 64, "--no-eos"),
    "--whole-held-out",
)


def make_mixable(cli):
    """What `EVERY_SELECTOR` names, with something for each selector to drop."""
    texts = pages(100, 30)
    write_lines("items.txt", [text[:120] for text in texts[:10]])
    make(cli, "web", [*texts[:85], *texts[20:30], *(text + " more" for text in texts[30:40])], "--split", "val=0.2")
    make(cli, "books", texts[70:])


def two_nights(cli, source="a", output="out"):
    """Leaves the first night's export and the second night's source. Gives the call that appends, with no --output."""
    texts, call = pages(30, 30), ("export", source, "--append", "--dedup", "--near-dedup", "--shuffle", 1)
    first = texts[:20] + texts[:2]
    cli("run", "--input", write_lines("a.txt", first), "--output", source)
    cli(*call, "--output", output)
    cli("run", "--input", write_lines("a.txt", [*first, *texts[15:], texts[3] + " more"]), "--output", source)
    return call


def advice_of(cli, *arguments):
    """What an export prints for trainers, by heading."""
    lines = cli("export", *arguments).out.partition("To train on it:\n")[2].splitlines()
    return {heading: line[13:] for line in lines if (heading := line[:13].strip())}
