"""Compares the kernels with the installed tokenizers on every code point in several contexts, and on the whole corpus.

For tokenizers 0.2x, put .venv/tokenizers-0.2x on PYTHONPATH. NUMBA_BOUNDSCHECK=1 adds bounds checks.
"""

import argparse
import json
import sys
from itertools import islice
from pathlib import Path

import regex

from tests import kernel_cases as cases
from tests.benchmarks.families import metaspace_model
from tokcore.encoders.hf_reference import REFERENCE

NAMES = [*cases.PUBLISHED, *cases.BYTE_LEVEL_STEPS, *cases.METASPACE_STEPS]
PARTS = ["random", "code-points", "corpus"]
# Unassigned and private code points, ideographs and Hangul syllables come in long runs that are all treated alike.
_IN_A_LONG_RUN = regex.compile(r"[\p{Cn}\p{Co}\p{Unified_Ideograph}\p{HST=LVT}\p{Tangut}]").match


def definition_of(name, options):
    if name in cases.BYTE_LEVEL_STEPS:
        return cases.with_steps(cases.eager_byte_model(), cases.BYTE_LEVEL_STEPS[name])
    if name in cases.METASPACE_STEPS:
        trained = json.loads((metaspace_model(options.corpus / "docs", options.scratch) / "tokenizer.json").read_text())
        return trained | {"normalizer": None} | cases.METASPACE_STEPS[name]
    return cases.published(name)


def texts_of(part, options):
    every = options.every
    if part == "random":
        return iter(cases.random_texts(500_000 // every, seed=1))
    if part == "code-points":
        chosen = (each for each in cases.characters() if ord(each) % every == 0 or not _IN_A_LONG_RUN(each))
        return (context.format(each) for each in chosen for context in cases.CONTEXTS)
    lines = (line for path in sorted((options.corpus / "docs").iterdir()) for line in path.open("rb"))
    return (json.loads(line)["text"] for line in islice(lines, 0, None, every))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=Path("build/corpus"), help="made by make_corpus.py")
    parser.add_argument("--scratch", type=Path, default=Path("build/bench"))
    parser.add_argument("--tokenizers", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--every", type=int, default=1, help="take one in N texts, and of the long runs of code points")
    options, failed = parser.parse_args(), False
    for name in options.tokenizers:
        pair = cases.Pair(definition_of(name, options), parse_special_tokens=True)
        for part in options.parts:
            texts, count, differing = texts_of(part, options), 0, []
            while batch := list(islice(texts, 500 if part == "corpus" else 20_000)):
                count += len(batch)
                differing += pair.differing(batch)
            examples = [ascii(text[:60]) for text in sorted(differing, key=len)[:5]]
            print(f"{name}, {part}: {len(differing):,} of {count:,} differ from {REFERENCE}", *examples, flush=True)
            failed |= bool(differing) or not count
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
