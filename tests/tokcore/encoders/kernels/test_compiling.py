"""What depends on how numba is set up, and so needs processes of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, write

pytestmark = pytest.mark.slow

# Unoptimized code compiles in half the time, and makes the same accesses.
CHECKED = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "0"}
EVERY_KERNEL = ["points[bert]", "points[t5]", "tidied-unigram", "prefix", "llama3", "llama2", "remembered"]
ONE_KERNEL = """
import numpy as np
from tokcore.encoders.kernels import normalizers
out = np.zeros(2, np.uint8)
normalizers._map_bytes(np.uint8([1, 2]), np.uint8([0, 7, 9]), out)
print(*out, "loaded" if normalizers._map_bytes.stats.cache_hits else "compiled")
"""


def test_the_kernels_stay_inside_their_buffers():
    tests = Path(__file__).with_name("test_exactness.py"), ROOT / "tests/tokcore/sources/test_json_kernel.py"
    chosen = " or ".join([*EVERY_KERNEL, "json_kernel"])
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *tests, "-k", chosen]
    done = subprocess.run(command, env=CHECKED, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-3000:]


def test_bounds_checks_cover_plain_and_wide_accesses():
    code = """
import numpy as np
from tokcore.core.jit import inlined, load8, store8
import numba
for access in (lambda a: a[8], lambda a: load8(a, 1), lambda a: store8(a, 1, np.uint64(0))):
    inner = inlined(access)
    try:
        numba.njit(lambda a: inner(a))(np.zeros(8, np.uint8))
    except IndexError:
        print("caught")
"""
    assert subprocess.check_output([sys.executable, "-c", code], env=CHECKED, text=True).split() == ["caught"] * 3


@pytest.fixture
def start(tmp_path):
    """Runs a kernel from a copy of tokcore beside which no cache can be written, not even by root."""
    shutil.copytree(ROOT / "tokcore", tmp_path / "tokcore", ignore=shutil.ignore_patterns("__pycache__"))
    write(tmp_path / "tokcore/encoders/kernels/__pycache__", "a file in the folder's place")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA")}

    def process(home):
        homes = {"HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache")}
        command = [sys.executable, "-c", ONE_KERNEL]
        return subprocess.Popen(command, env=environment | homes, cwd=tmp_path, stdout=subprocess.PIPE, text=True)

    return process


def test_processes_that_start_together_share_a_cache_in_the_home_folder(start, tmp_path):
    home = tmp_path / "home"
    assert [each.communicate()[0][:4] for each in [start(home), start(home)]] == ["7 9 "] * 2
    assert start(home).communicate()[0] == "7 9 loaded\n"


def test_with_no_folder_to_write_to_each_process_compiles(start, tmp_path):
    assert start(write(tmp_path / "home", "a file")).communicate()[0] == "7 9 compiled\n"


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_cache_is_compiled_again_and_mended(start, tmp_path, suffix):
    start(home := tmp_path / "home").communicate()
    (path,) = home.rglob(f"*.{suffix}")
    for damaged in (b"", path.read_bytes()[:-40]):
        path.write_bytes(damaged)
        assert start(home).communicate()[0] == "7 9 compiled\n"
    assert start(home).communicate()[0] == "7 9 loaded\n"
