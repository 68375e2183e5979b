"""The kernels with numba's bounds checks, which need a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, write

pytestmark = pytest.mark.slow

# Unoptimized code compiles in half the time, and makes the same accesses.
CHECKED = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "0"}
EVERY_KERNEL = [
    "points[bert]",
    "points[t5]",
    "tidied-unigram",
    "prefix",
    "llama3",
    "o200k",
    "llama2",
    "remembered",
    "file[t5]",
]


def test_the_kernels_stay_inside_their_buffers():
    tests = Path(__file__).with_name("test_exactness.py"), ROOT / "tests/tokcore/sources/test_json_kernel.py"
    chosen = " or ".join([*EVERY_KERNEL, "json_kernel"])
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *tests, "-k", chosen]
    done = subprocess.run(command, env=CHECKED, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-3000:]


def test_bounds_checks_cover_plain_and_wide_accesses(tmp_path):
    accesses = ["a[8]", "load8(a, 1)", "store8(a, 1, u(0))", "store64(a, 0, load64(a, 0))", "store_five(a, 0, 0, 0)"]
    code = "import numpy as np\nfrom tokcore.core.jit import *\n"
    for access in accesses:
        code += f"try: kernel(lambda a: {access} is None)(np.zeros(8, np.uint8))\nexcept IndexError: print('caught')\n"
    command = [sys.executable, write(tmp_path / "accesses.py", code)]
    assert subprocess.check_output(command, env=CHECKED, text=True).split() == ["caught"] * len(accesses)
