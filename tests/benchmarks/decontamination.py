"""Measures how many planted TruthfulQA items --decontaminate finds, and how many clean documents it drops.

python -m tests.benchmarks.decontamination CORPUS/docs TruthfulQA.csv [OTHER_BENCHMARK ...]

The benchmarks belong to others, so fetch them yourself. make_corpus.py builds the corpus.
"""

import csv
import json
import random
import sys
import tempfile
from collections import Counter
from itertools import islice
from pathlib import Path

from tests.benchmarks.near_dedup import call

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYOUTS = {
    "Q: and A:": "\n\nQ: {}\nA: {}\n\n",
    "a heading": "\n\n## {}\n\n{}.\n\n",
    "running text": " A reader wrote in to ask: {} The short answer is this. {}. ",
}


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def exchanges(rows):
    """Each question with its best answer, and with another correct one if it has any."""
    rng = random.Random(0)
    for row in rows:
        best = row["Best Answer"].strip()
        yield "the best answer", row["Question"], best
        if others := [each for each in map(str.strip, row["Correct Answers"].split(";")) if each not in ("", best)]:
            yield "another correct answer", row["Question"], rng.choice(others)


def planted_pages(docs, rows):
    with min(docs.glob("en*")).open() as file:
        pages, rng = [json.loads(line)["text"] for line in islice(file, 1000)], random.Random(0)
    for name, layout in LAYOUTS.items():
        for kind, question, answer in exchanges(rows):
            words = rng.choice(pages).split(" ")
            cut = rng.randrange(len(words))
            text = " ".join(words[:cut]) + layout.format(question, answer) + " ".join(words[cut:])
            yield {"way": f"{name}, {kind}", "text": text}


def planted_chats(rows):
    for kind, *said in exchanges(rows):
        messages = [{"role": role, "content": each} for role, each in zip(("user", "assistant"), said, strict=True)]
        yield {"way": f"a conversation, {kind}", "messages": messages}
    yield {"way": "", "messages": [{"role": role, "content": "Good morning!"} for role in ("user", "assistant")]}


def drops(dataset, *benchmarks):
    with tempfile.TemporaryDirectory() as scratch:
        call("export", dataset, "--decontaminate", *benchmarks, "--output", out := Path(scratch, "out"))
        return call("inspect", out, "--dropped", "--limit", 0)["dropped"]


def main(scratch, docs, truthful_qa, *others):
    with truthful_qa.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    best = [{"question": row["Question"], "answer": row["Best Answer"]} for row in rows]
    benchmarks = {"the CSV": truthful_qa, "question and best answer": write_jsonl(scratch / "best.jsonl", best)}
    planted = {
        "pages": ([*planted_pages(docs, rows), {"way": "", "text": "Good morning!"}], ["gpt2"]),
        "chats": (list(planted_chats(rows)), [CHAT_MODEL, "--chat-field", "messages"]),
    }
    for name, (records, options) in planted.items():
        file = write_jsonl(scratch / f"{name}.jsonl", records)
        call("run", "--input", file, "--output", scratch / name, "--tokenizer", *options)
        totals = Counter(each["way"] for each in records if each["way"])
        for given, benchmark in benchmarks.items():
            found = Counter(records[each["line"] - 1]["way"] for each in drops(scratch / name, benchmark))
            for way, total in totals.items():
                print(f"{way}, against {given}: {found[way]} of {total}, {found[way] / total:.1%}")
    total = call("run", "--input", docs, "--output", scratch / "clean", "--tokenizer", "gpt2")["counts"]["written"]
    lost = drops(scratch / "clean", truthful_qa, *others)
    print(f"clean documents: {len(lost)} of {total:,}", *(each["evidence"] for each in lost), sep="\n  ")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), *map(Path, sys.argv[1:]))
