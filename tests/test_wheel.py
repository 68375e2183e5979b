import os
import subprocess
import sys

import pytest

from tests.support import ROOT, texts_in, write

pytestmark = pytest.mark.slow


def test_the_wheel_is_pure_python_and_works_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("tokcore-*-py3-none-any.whl")
    site = tmp_path / "site"
    subprocess.run([*pip, "install", "--no-deps", "--target", site, wheel], check=True)
    how = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = "import tokcore, tokcore_beam; print(tokcore.__file__, tokcore_beam.__file__)"
    assert subprocess.check_output([sys.executable, "-c", where], text=True, **how).count(str(site)) == 2
    write(tmp_path / "a.txt", "from the wheel")
    tokcore = [sys.executable, site / "bin/tokcore"]
    subprocess.run([*tokcore, "run", "--input", "a.txt", "--tokenizer", "bytes", "--output", "out"], check=True, **how)
    assert texts_in(tmp_path / "out") == ["from the wheel"]
    subprocess.run([*tokcore, "inspect", "out", "--html", "page.html"], check=True, **how)
    assert "<h1>out</h1>" in (tmp_path / "page.html").read_text()
