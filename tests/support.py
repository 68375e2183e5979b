"""Helpers that many tests share."""

import json
import random
import subprocess
import sys
from functools import cache
from pathlib import Path

import tokcore

ROOT = Path(__file__).parents[1]
VECTORS = ROOT / "tests/vectors"
TOKCORE = [sys.executable, "-m", "tokcore_beam"]
# Beam's in-memory runner, by a name that sends it down the path of a cluster.
AS_CLUSTER = ["--runner", "apache_beam.runners.portability.fn_api_runner.FnApiRunner", "--environment_type=LOOPBACK"]
GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
_WORDS = ["the", "a", "river", "stone", "quietly", "über", "naïve", "中", "1984", "x", "don't", "well-kept", "🙂"]


def vectors(name):
    return [json.loads(line) for line in (VECTORS / name).read_bytes().splitlines()]


@cache
def model(name):
    """The folder with a hub model's tokenizer files."""
    from huggingface_hub import snapshot_download

    files = ["tokenizer*.json", "special_tokens_map.json", "config.json", "vocab.*", "merges.txt", "*.model"]
    return Path(snapshot_download(name, allow_patterns=files))


def reference(name, parse_special_tokens=False):
    """tokenizers itself, under either API, as a function from a text or a pair to its encoding."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(model(name) / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):
        compiled = tokenizer.compile()

        def encode(*texts, max_length=None):
            cut = max_length and tokenizers.Truncation(max_length)
            how = {"padding": None, "truncation": cut, "encode_special_tokens": not parse_special_tokens}
            return compiled.encode(texts if len(texts) == 2 else texts[0], **how)

        return encode
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = not parse_special_tokens

    def encode_old(*texts, max_length=None):
        tokenizer.enable_truncation(max_length) if max_length else tokenizer.no_truncation()
        return tokenizer.encode(*texts)

    return encode_old


def sentences(count, seed=0, most_words=12):
    rng = random.Random(seed)
    return [" ".join([f"{seed}.{i}", *rng.choices(_WORDS, k=rng.randrange(most_words))]) for i in range(count)]


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_lines(path, texts):
    return write(path, "".join(text + "\n" for text in texts))


def write_jsonl(path, records):
    return write_lines(path, [json.dumps(each if isinstance(each, dict) else {"text": each}) for each in records])


def ids_in(dataset, split="train"):
    return [record["input_ids"].tolist() for record in tokcore.open_dataset(dataset, split)]


def texts_in(dataset, split="train"):
    """Of a dataset that was made with the byte tokenizer."""
    return [bytes(each - 1 for each in ids if each).decode() for ids in ids_in(dataset, split)]


def manifest_of(dataset):
    return json.loads((Path(dataset) / "manifest.json").read_text())


def files_in(folder, pattern="**/*"):
    found = {str(path.relative_to(folder)): path for path in Path(folder).glob(pattern) if path.is_file()}
    return {name: path.read_bytes() for name, path in found.items() if not is_history(name)}


def is_history(path):
    """Whether it belongs to a dataset's past or its hints, in which a rerun differs from a clean run."""
    return "_tokcore/versions/" in path or path.endswith("_tokcore/stamps")


def with_a_tokenizer(arguments):
    """Most tests do not care about ids, so a run that names neither a tokenizer nor a job file gets bytes."""
    words = [str(each) for each in arguments]
    is_named = any(word.startswith("--tokenizer") or word.endswith(".toml") for word in words)
    return ["run", "--tokenizer=bytes", *words[1:]] if words[:1] == ["run"] and not is_named else words


def spawn(*arguments, **how):
    """The real program, in a process of its own."""
    return subprocess.run([*TOKCORE, *with_a_tokenizer(arguments)], capture_output=True, text=True, check=False, **how)


def imports_beam(*arguments):
    return "apache_beam" in imported_by(*arguments)


def imported_by(*arguments):
    """The modules that a successful call of the command line imports."""
    code = "import atexit, sys; from tokcore_beam.cli import main; atexit.register(lambda: print(*sys.modules)); "
    code += "main.console()"
    done = subprocess.run(
        [sys.executable, "-c", code, *with_a_tokenizer(arguments)], capture_output=True, text=True, check=True
    )
    return set(done.stdout.split())


def before_the_graph(monkeypatch, first_attempt):
    """As when a cluster starts a job again. `first_attempt` gets a function that runs the job's graph."""
    from tokcore_beam import graph
    from tokcore_beam.runners.local import run_pipeline
    from tokcore_beam.work import UNSUPERVISED

    build = graph.build

    def build_after_it(pipeline, stages, supervision):
        monkeypatch.setattr(graph, "build", build)
        first_attempt(lambda: run_pipeline(stages, UNSUPERVISED, []))
        build(pipeline, stages, supervision)

    monkeypatch.setattr(graph, "build", build_after_it)
