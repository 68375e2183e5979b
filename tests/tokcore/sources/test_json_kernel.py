"""Python's json module is the judge."""

import json
import random

import numpy as np
import pyarrow as pa
import pytest

from tests.support import write_lines
from tests.tokcore.sources.helpers import read
from tokcore.sources.formats import json as jsonl
from tokcore.sources.formats import json_kernel

NAMES = ["text", "é"]
ODDITIES = r"""
    " \ \\ \" \/ \b \x \u \u00 \u00e9 \u00G9 \u0000 \ud83d \ude42 \ud83d\u0041 \uD83D\uDE42 { } [ ] , : {} [] "": "a":1,
    "text":"", "\u0074ext":"", 0 00 - + . e E 1e5 1e999 true tru null false NaN Infinity é 🙂
""".split()  # noqa: SIM905
ODDITIES += [" ", "\t", "\0", "\x1f", "\x7f", "[" * 70]


def columns_of(lines):
    starts = np.cumsum([0, *(len(line.encode()) + 1 for line in lines[:-1])])
    return json_kernel.strings_in("\n".join([*lines, ""]).encode(), starts, NAMES)


def random_text(rng):
    return "".join(rng.choices('abcdefg "\\/\n\t\b\0\x7f\x80é\u07ff\u0800語\uffff🙂\U0010ffff', k=rng.randrange(20)))


def random_value(rng, depth=0):
    if depth < 3 and rng.random() < 0.4:
        items = [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
        return items if rng.random() < 0.5 else dict(zip(["text", "b"], items, strict=False))
    return rng.choice([True, False, None, 0, -12, 0.5, -1e-7, 1e22, random_text(rng)])


def random_line(rng):
    members = [*((name, random_text(rng)) for name in NAMES), *((name, random_value(rng)) for name in ("tex", "next"))]
    separators = rng.choice([(",", ":"), (", ", ": "), (" ,\t", " :")])
    return json.dumps(dict(rng.sample(members, 4)), ensure_ascii=rng.random() < 0.5, separators=separators)


def test_it_takes_what_python_writes():
    rng = random.Random(0)
    lines = [random_line(rng) for _ in range(3000)]
    for name, column in zip(NAMES, columns_of(lines), strict=True):
        assert column.to_pylist() == [json.loads(line)[name] for line in lines]


def test_every_code_point_as_an_escape():
    text = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x110000)]))
    assert columns_of([json.dumps(dict.fromkeys(NAMES, text))])[0].to_pylist() == [text]


@pytest.mark.slow
def test_a_damaged_line_is_given_up_or_read_as_python_and_arrow_do():
    rng, taken = random.Random(1), 0
    for _ in range(8000):
        line = random_line(rng)
        at = rng.randrange(len(line))
        rest = line[at + rng.randrange(3) :] if rng.random() < 0.9 else ""
        line = line[:at] + rng.choice(["", *ODDITIES]) + rest
        if columns := columns_of([line]):
            taken += 1
            table = jsonl._read(f"{line}\n".encode(), pa.schema([(name, pa.string()) for name in NAMES]))
            assert [each[0].as_py() for each in columns] == [json.loads(line)[name] for name in NAMES], line
            assert [each.nbytes for each in columns] == [each.nbytes for each in table.columns]  # Blocks go by it.
    assert 800 < taken < 6000


@pytest.mark.parametrize("odd", ['{"text": null}', '{"text": "\\ud800"}', '{"other": 1}', '{"text": "a"}{}', ""])
def test_a_file_reads_the_same_with_it(tmp_path, monkeypatch, odd):
    rng, results, strings_in = random.Random(2), [], json_kernel.strings_in
    path = write_lines(tmp_path / "a.jsonl", [odd if number == 50 else random_line(rng) for number in range(100)])
    without = read(path, keep_field=("é",), recorded={"é": "string"})
    monkeypatch.setattr(jsonl, "KERNEL_BYTES", range(1 << 20))
    monkeypatch.setattr(json_kernel, "strings_in", lambda *given: results.append(strings_in(*given)) or results[-1])
    assert repr(read(path, keep_field=("é",), recorded={"é": "string"})) == repr(without)
    assert results and (odd or all(results))
