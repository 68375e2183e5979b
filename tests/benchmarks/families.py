"""Each family of tokenizers beside a bare script, and with tokenizers 0.2x beside 1.x. All ids are compared."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tests import kernel_cases as cases
from tests.benchmarks.rows import model, pace, peer, tokcore
from tests.benchmarks.timing import require_same_tokens
from tokcore.encoders.hf_json import SPLIT_PATTERNS

OLD_TOKENIZERS = Path(sys.prefix, "tokenizers-0.2x")
GIGATOKEN, TOKENIZERS = "gigatoken_script", "tokenizers_script"
_LOAD_KERNEL = "import sys, tokcore; tokcore.load_tokenizer(sys.argv[1]).engine._fastest.kernels.engine"


class Family(NamedTuple):
    title: str
    scripts: tuple[str, ...]  # The fastest on the corpus is taken.
    eos: tuple[str, int] | None = None  # For those that add no marker by themselves.
    is_slow: bool = False  # Its script takes minutes, and runs once.


FAMILIES = {
    "bert": Family("BERT", (TOKENIZERS,), is_slow=True),
    "t5": Family("T5", (TOKENIZERS,), is_slow=True),
    "xlm-r": Family("XLM-R", (TOKENIZERS,), is_slow=True),
    # gigatoken does not load SmolLM2, and fastokens is ten times slower on it than tokenizers.
    "smollm2": Family("SmolLM2", (TOKENIZERS,), ("<|endoftext|>", 0)),
    "pythia": Family("Pythia", (GIGATOKEN, TOKENIZERS), ("<|endoftext|>", 0)),
    "metaspace": Family("BPE with Metaspace", (GIGATOKEN,), ("</s>", 2)),
    "gpt2": Family("GPT-2", (GIGATOKEN,), ("<|endoftext|>", 50256)),
}


def metaspace_model(docs, scratch):
    """A folder with 32,000 pieces and Llama 2's steps. It is trained once, on every tenth document."""
    path = scratch / "metaspace/tokenizer.json"
    if not path.exists():
        records = (line for file in sorted(docs.iterdir()) for line in islice(file.open("rb"), 0, None, 10))
        lines = (line for record in records for line in json.loads(record)["text"].splitlines())
        definition = cases.train_metaspace(lines, 32_000, cases.METASPACE_STEPS["like-llama2"])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(definition))
    return path.parent


def _job(name, bench, source, **how):
    family = FAMILIES[name]
    flags = ("--eos", "--eos-token", family.eos[0]) if family.eos else ()
    return tokcore(source, "--tokenizer", _folder(name, bench), "--parse-special-tokens", *flags, **how)


def _folder(name, bench):
    """It holds only the tokenizer.json, which is all that a script reads. SmolLM2's configuration changes some ids."""
    if name == "metaspace":
        return metaspace_model(bench.inputs.docs, bench.scratch)
    (folder := bench.scratch / name).mkdir(exist_ok=True)
    shutil.copy(Path(model(cases.PUBLISHED[name]), "tokenizer.json"), folder)
    return folder


def _script(script, name, bench, source):
    family, python = FAMILIES[name], bench.peers if script == GIGATOKEN else sys.executable
    return peer(python, script, _folder(name, bench), source, *(family.eos or ())[1:], once=family.is_slow)


def _on_old_tokenizers(job):
    if not OLD_TOKENIZERS.exists():
        sys.exit(f"{OLD_TOKENIZERS} is missing. `make bench` installs it.")
    path = os.pathsep.join(filter(None, [str(OLD_TOKENIZERS), os.environ.get("PYTHONPATH")]))
    job.name, job.command = f"{job.name}, tokenizers 0.2x", ["env", f"PYTHONPATH={path}", *job.command]
    return job


def _compile(name, bench):
    """Only a machine's first run pays for that."""
    subprocess.run([sys.executable, "-c", _LOAD_KERNEL, _folder(name, bench)], check=True)


def _figures(contender, source):
    return f"{pace(contender, source)}, {contender.megabytes:,.0f} MB"


def family(name, bench):
    _compile(name, bench)
    title, scripts = FAMILIES[name].title, FAMILIES[name].scripts
    for work, source in (("the corpus", bench.inputs.docs), ("1 GB", bench.inputs.gigabyte())):
        ours, others = _job(name, bench, source), [_script(script, name, bench, source) for script in scripts]
        old = [_on_old_tokenizers(_job(name, bench, source))] if source == bench.inputs.docs else []
        bench.race(ours, *old, *others)
        require_same_tokens(ours, *old, *others)
        best = min(others, key=lambda each: each.seconds)
        scripts, ratio = [best.name], ours.seconds / best.seconds
        result = f"{1 / ratio:.1f}x as fast" if FAMILIES[name].is_slow else f"{ratio:.2f}x its time"
        beside = f"{best.name.replace('_', ' ')}: {_figures(best, source)}"
        yield f"{title}, {work}", _figures(ours, source), beside, result
        for each in old:
            slowdown = f"{each.seconds / ours.seconds:.2f}x its time"
            yield "the same with tokenizers 0.2x", _figures(each, source), "itself with 1.x", slowdown


def rank_file(name, bench):
    """Llama 4's file has o200k's pattern. The scripts get Tekken's ranks ready cut out of its tekken.json."""
    path = ranks = OLD_TOKENIZERS / "llama_models/llama4/tokenizer.model"
    scheme, first, eos = "o200k", 0, 200001
    if name == "tekken":
        path, ranks = OLD_TOKENIZERS / "mistral_common/data/tekken_240911.json", bench.scratch / "tekken.tiktoken"
        scheme, first, eos = "nemotron", 1000, 2
        vocab = json.loads(path.read_bytes())["vocab"][: 131072 - first]
        ranks.write_text("".join(f"{each['token_bytes']} {each['rank']}\n" for each in vocab))
    subprocess.run([sys.executable, "-c", _LOAD_KERNEL, path], check=True)
    source, others = bench.inputs.gigabyte(), []
    ours = tokcore(source, "--tokenizer", path, "--no-special-tokens", "--eos")
    for library in ("gigatoken", "fastokens", "tiktoken"):
        python = bench.peers if library == "gigatoken" else sys.executable
        arguments = (library, ranks, scheme, SPLIT_PATTERNS[name], first, eos, source)
        others.append(peer(python, "ranks_script", *arguments, once=library != "gigatoken"))
        others[-1].name = f"{library} script"
    bench.race(ours, *others)
    require_same_tokens(ours, *others)
    best = min(others, key=lambda each: each.seconds)
    beside, ratio = f"{best.name}: {_figures(best, source)}", ours.seconds / best.seconds
    yield f"{name}'s pattern, 1 GB", _figures(ours, source), beside, f"{ratio:.2f}x its time"


def kernel_workers(bench):
    """The row `workers` has the same for GPT-2. Start-up is that of a job just large enough for the kernel."""
    _compile("t5", bench)
    large, small = bench.inputs.gigabyte(), bench.inputs.docs_over(1, "en-00000*")
    two, one = (_job("t5", bench, large, workers=count) for count in (2, 1))
    two_small, one_small = (_job("t5", bench, small, workers=count, ids=None) for count in (2, 1))
    bench.race(two, one, two_small, one_small)
    require_same_tokens(two, one)
    speedup = (one.seconds - one_small.seconds) / (two.seconds - two_small.seconds)
    yield "two workers, T5, 1 GB", pace(two, large), f"one worker: {pace(one, large)}", f"{speedup:.2f}x after start-up"


FAMILY_ROWS = {f"family-{name}": partial(family, name) for name in FAMILIES} | {"kernel-workers": kernel_workers}
FAMILY_ROWS |= {f"ranks-{name}": partial(rank_file, name) for name in ("o200k", "tekken")}
