"""Kernels are compiled once, kept on disk, and compiled again when anything that they use has changed."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest

from tests.support import write
from tokcore.core.utf8 import is_utf8

MODULE = """
import sys
import numpy as np
from tokcore.core.jit import inlined, kernel

TABLE = np.array([0, 7, 9])

@inlined
def looked_up(at):
    return TABLE[at] + 100

@kernel
def total(places):
    return looked_up(places[0]) + looked_up(places[1])

print(total(np.uint8([1, 0, 2])[::2]), total(np.uint8([1, 1])), "compiled" if "numba" in sys.modules else "loaded")
"""
EVERY_STAMP = """
import importlib, pathlib, tokcore
from tokcore.core import jit
root = pathlib.Path(tokcore.__file__).parent
for path in sorted(root.rglob("*.py")):
    if "@kernel" in path.read_text():
        module = importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
        print(*(jit._stamp(each.function, ()) for each in vars(module).values() if isinstance(each, jit.Kernel)))
"""


@pytest.fixture
def start(tmp_path):
    """Runs a kernel from a folder beside which no cache can be written, not even by root."""
    write(tmp_path / "__pycache__", "a file in the folder's place")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA")}

    def process(source=MODULE, home=tmp_path / "home"):
        homes = {"HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache")}
        command = [sys.executable, write(tmp_path / f"module{len(source)}.py", source)]
        return subprocess.Popen(command, env=environment | homes, stdout=subprocess.PIPE, text=True)

    return process


@pytest.mark.slow
def test_processes_that_start_together_share_a_cache_in_the_home_folder(start):
    assert [each.communicate()[0][:7] for each in [start(), start(MODULE + "\n")]] == ["216 214"] * 2
    assert start().communicate()[0] == "216 214 loaded\n"


@pytest.mark.slow
def test_a_changed_constant_or_callee_is_compiled_again(start):
    assert start().communicate()[0] == "216 214 compiled\n"
    assert start(MODULE.replace("7, 9", "7, 8")).communicate()[0] == "215 214 compiled\n"
    assert start(MODULE.replace("+ 100", "+ 200")).communicate()[0] == "416 414 compiled\n"


@pytest.mark.slow
def test_with_no_folder_to_write_to_each_process_compiles(start, tmp_path):
    home = write(tmp_path / "home", "a file")
    assert [start(home=home).communicate()[0] for _ in range(2)] == ["216 214 compiled\n"] * 2


@pytest.mark.slow
def test_a_damaged_cache_is_compiled_again_and_mended(start, tmp_path):
    start().communicate()
    one, other = (tmp_path / "home").rglob("*.kernel")
    one.write_bytes(b"")
    other.write_bytes(other.read_bytes()[:-40])
    assert [start().communicate()[0] for _ in range(2)] == ["216 214 compiled\n", "216 214 loaded\n"]


def test_every_kernel_has_the_same_name_on_disk_in_every_process():
    first, second = (subprocess.check_output([sys.executable, "-c", EVERY_STAMP]).split() for _ in range(2))
    assert first == second
    assert len(set(first)) > 40


def test_utf8_is_judged_as_python_does():
    rng = random.Random(0)
    valid = [each.encode() for each in ("a", "a" * 29, *"\x80\u07ff\u0800\ud7ff\ue000\uffff\U00010000\U0010ffff")]
    edges = bytes.fromhex("7f 80 8f 90 9f a0 bf c0 c1 c2 df e0 e1 ed ef f0 f1 f4 f5 ff")
    verdicts = set()
    for _ in range(20_000):
        odd = bytes(rng.choices(edges, k=rng.randrange(3))) + b"\x80" * rng.randrange(3)
        text = b"".join([*rng.choices(valid, k=rng.randrange(30)), odd, *rng.choices(valid, k=rng.randrange(3))])
        verdicts.add(expected := text.decode(errors="ignore").encode() == text)
        assert is_utf8(np.frombuffer(text, np.uint8)) == expected, text
    assert verdicts == {True, False}
