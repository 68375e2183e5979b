"""The rows for a recipe of 1 GB: a night with nothing to do, `find` and `why`."""

import json
import shutil
import subprocess

from tests.benchmarks.near_dedup import TOKCORE
from tests.benchmarks.rows import GPT2, model
from tests.benchmarks.timing import Contender

_RECIPE = """
output = "built"
tokenizer = "{tokenizer}"
eos = true

[sources.prose]
input = ["{docs}/en-*", "{docs}/multi-*", "{docs}/help-*", "{docs}/dictionaries-*"]
min_words = 200

[sources.code]
input = ["{docs}/*code-*"]

[export]
dedup = true
shuffle = 1
pack = 2048
"""


def answers(bench):
    """The phrase is taken from the corpus, and Python's own search of the input gives the count to expect."""
    docs, recipe = bench.inputs.gigabyte(), bench.scratch / "recipe.toml"
    recipe.write_text(_RECIPE.format(tokenizer=model(GPT2), docs=docs))
    subprocess.run([*TOKCORE, "build", recipe, "--quiet", "--workers", "2"], check=True)
    export, phrase, file = bench.scratch / "built/export", "free software foundation", max(docs.glob("more-code-*"))
    commands = {
        "a build with nothing to do": ["build", recipe],
        "find, in the packed export": ["find", export, phrase.upper()],
        "find, in its source of code": ["find", export.with_name("code"), phrase.upper()],
        "why, for a line in the packed export": ["why", export, "--line", f"{file}:3000"],
    }
    nothing, _, find, why = runs = [
        Contender(name, [*TOKCORE, *each, "--json"], None) for name, each in commands.items()
    ]
    bench.race(*runs, floor := Contender("reading", ["sh", "-c", f"cat {export}/train/*.bin > /dev/null"], None))
    texts = (json.loads(line)["text"] for path in docs.glob("*code-*") for line in path.read_bytes().splitlines())
    assert json.loads(find.printed[0])["documents"] == sum(phrase in " ".join(each.lower().split()) for each in texts)
    assert json.loads(nothing.printed[0])["up_to_date"] and json.loads(why.printed[0])["trails"][0]["fate"] == "kept"
    shutil.rmtree(export.parent)
    for each in runs:
        yield f"{each.name}, 1 GB", f"{each.seconds:.1f} s, {each.megabytes:,.0f} MB", f"cat: {floor.seconds:.1f} s", ""
