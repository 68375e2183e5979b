"""The rows beside two Rust programs of AI2's. Each needs its program on the PATH, and is left out otherwise."""

import json
import shutil
import sys

from tests.benchmarks.filters import CHAIN
from tests.benchmarks.near_dedup import TOKCORE, tokenized
from tests.benchmarks.rows import GPT2, model, pace, tokcore
from tests.benchmarks.timing import OUT, Contender

# What datamap-rs has of the four filters' rules, in their order. It has none of FineWeb's, and counts no sentences.
_RULES = [
    ("massive_web_repetition_filter", {}),
    ("page_len_filter", {"length_type": "word", "lower_bound": 50, "upper_bound": 100_000, "ignore_punctuation": True}),
    ("word_len_filter", {"lower_bound": 3, "upper_bound": 10}),
    ("symbol_ratio_filter", {"max_symbol_to_word_ratio": 0.1}),
    ("bullet_filter", {"max_bullet_ratio": 0.9}),
    ("ellipsis_line_ratio_filter", {"max_ratio": 0.3}),
    ("alphabetic_word_ratio_filter", {"max_ratio": 0.2}),
    ("stop_word_filter", {"count_unique": True, "min_stop_word": 2}),
    ("line_len_modifier", {"lower_bound": 3}),
    ("regex_text_filter", {"regex_string": r"(?i)lorem ipsum|\{"}),
    ("regex_line_modifier", {"regex_string": "javascript|terms of use|privacy policy|cookie policy|uses? cookies"}),
]


def _found(name):
    if not (path := shutil.which(name)):
        print(f"  {name} is not on the PATH, so its rows are left out", file=sys.stderr)
    return path and ["env", "RAYON_NUM_THREADS=2", path]


def duplodocus(bench):
    """Both write what they keep. tokcore starts from ids, which a user has already, and duplodocus from the text."""
    if not (program := _found("duplodocus")):
        return
    docs, work = bench.inputs.docs, bench.scratch / "duplodocus"
    ids = tokenized(bench, docs, "--tokenizer", model(GPT2))
    words = ["--tokenizer", "uniseg", "--num-buckets", 16, "--bucket-size", 8, "--remove-duplicates", "true"]
    near = ["minhash-memory", *words, "--storage-dir", work, "--cleanup-storage"]
    for flag, command in (("--dedup", ["exact-dedup-memory", "--text-key", "text"]), ("--near-dedup", near)):
        ours = Contender(f"tokcore {flag}", [*TOKCORE, "export", ids, flag, "--workers", 2, "--output", OUT], None)
        theirs = Contender("duplodocus", [*program, *command, "--input-dir", docs, "--output-dir", OUT], None)
        bench.race(ours, theirs)
        figures = f"{ours.cpu:.1f} CPU s", f"duplodocus: {theirs.cpu:.1f} CPU s"
        yield f"{flag}, the corpus", *figures, f"{ours.cpu / theirs.cpu:.2f}x its time"


def datamap(bench):
    if not (program := _found("datamap-rs")):
        return
    english, config = bench.inputs.docs_over(1, "en*"), bench.scratch / "rules.json"
    config.write_text(json.dumps({"text_field": "text", "pipeline": [{"name": n, "kwargs": k} for n, k in _RULES]}))
    steps = [argument for call in CHAIN for argument in ("--step", call)]
    ours = tokcore(english, "--tokenizer", "none", "--format", "jsonl", *steps, ids=None)
    command = [*program, "map", "--input-dir", english, "--config", config, "--output-dir", OUT]
    bench.race(ours, theirs := Contender("datamap-rs", command, None))
    ratio = f"{theirs.seconds / ours.seconds:.1f}x as fast"
    yield "the four quality filters, English", pace(ours, english), f"datamap-rs: {pace(theirs, english)}", ratio


PROGRAM_ROWS = {"duplodocus": duplodocus, "datamap": datamap}
