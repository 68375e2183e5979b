import hashlib
import os
import shutil
import time
from pathlib import Path

import pytest

from tests.support import ROOT, VECTORS, files_in, write
from tokcore.core.units import UnitSizes
from tokcore.tools.elmo import Script

SCRIPT = VECTORS / "elmo_script"
SHARD = "in/news.en.heldout-0000{}-of-00050"


def elmo(cli, word_len=8, **how):
    return cli("elmo", "--file_path", SCRIPT / "input", "--file_num", 3, "--word_len", word_len, "--json", **how)


def expected(word_len):
    lines = (SCRIPT / f"word_len_{word_len}/bin.sha256").read_text().splitlines()
    return {name: digest for digest, name in map(str.split, lines)}


def hashes():
    return {name: hashlib.sha256(Path("bin_path", name).read_bytes()).hexdigest() for name in os.listdir("bin_path")}


@pytest.mark.parametrize("word_len", [8, 4])
@pytest.mark.parametrize("in_small_units", [False, True])
def test_the_files_are_those_of_the_original(cli, request, monkeypatch, word_len, in_small_units):
    if in_small_units:
        request.getfixturevalue("small_units")
        monkeypatch.setattr("tokcore.sources.reader.UNIT_SIZES", UnitSizes(200, 200, small_file=1))
        monkeypatch.setattr("tokcore.tools.elmo._WORDS_AT_ONCE", 20)
    assert elmo(cli, word_len).json["counts"]["written"] == len(expected(word_len))
    assert Path("data.txt").read_bytes() == (SCRIPT / f"word_len_{word_len}/data.txt").read_bytes()
    assert hashes() == expected(word_len)


def test_a_rerun_removes_its_own_stale_files_and_no_others(cli):
    elmo(cli, 8)
    write("bin_path/notes.bin", "mine")
    assert elmo(cli, 4).json["removed"] == len(expected(8)) - len(expected(4))
    assert hashes() == expected(4) | {"notes.bin": hashlib.sha256(b"mine").hexdigest()}


def test_a_run_after_a_crash_cleans_up(cli, monkeypatch):
    def crash(self, counts):
        raise OSError("the disk is gone")

    with monkeypatch.context() as patch:
        patch.setattr(Script, "finish", crash)
        elmo(cli, 8, code=1)
    elmo(cli, 4)
    assert hashes() == expected(4)


@pytest.mark.parametrize("name", ["0.bin", "85.bin", "999.bin"])
def test_a_numbered_file_that_it_did_not_write_stops_the_run(cli, name):
    elmo(cli, 8)
    os.utime(write(f"bin_path/{name}", "mine"), (time.time() + 5,) * 2)
    before = files_in("bin_path"), Path("data.txt").read_bytes()
    assert f"such as {name}" in elmo(cli, 4, code=1).err
    assert (files_in("bin_path"), Path("data.txt").read_bytes()) == before


def test_the_originals_files_are_replaced_but_never_deleted(cli):
    elmo(cli, 8)
    shutil.rmtree(".bin_path.tokcore")
    assert "did not write" in elmo(cli, 4, code=1).err
    elmo(cli, 8)
    assert hashes() == expected(8)


def test_doubled_spaces_and_a_last_line_with_no_line_end(cli):
    write(SHARD.format(0), "a  b\nc d e\na\tb")
    write(SHARD.format(1), "a b\n")
    cli("elmo", "--file_path", "in", "--file_num", 2, "--word_len", 2)
    assert Path("data.txt").read_text() == "a  b\na\tb\na b\n"
    files = files_in("bin_path")
    assert files["0.bin"] == files["1.bin"] == files["2.bin"]
    assert (len(files), len(files["0.bin"])) == (3, 2 * 50 * 4)


def test_no_line_is_short_enough(cli):
    write(SHARD.format(0), "a b c\n")
    assert "0 files" in cli("elmo", "--file_path", "in", "--file_num", 1, "--word_len", 2).out
    assert (Path("data.txt").read_text(), os.listdir("bin_path")) == ("", [])


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ([], 1, "00001-of-00050. Fetch it, or give --file_num 1"),
        (["--file_num", 1], 1, "00000-of-00050, line 2: not UTF-8"),
        (["--file_num", 1, "--save_path", SHARD.format(0)], 2, "an input"),
        (["--file_num", 1, "--bin_path", SHARD.format(0)], 2, "is a file"),
    ],
)
def test_bad_input(cli, flags, code, message):
    write(SHARD.format(0), b"fine\ncaf\xe9\n")
    assert message in cli("elmo", "--file_path", "in", *flags, code=code).err
    assert not Path("data.txt").exists()
    assert not Path("bin_path").exists()


def test_the_job_file(cli):
    job = ROOT / "configs/commands/elmo.toml"
    counts = cli("elmo", job, "--save_path", "kept.txt", "--bin_path", "bins", "--json").json["counts"]
    assert counts["written"] == len(os.listdir("bins")) == len(Path("kept.txt").read_text().splitlines()) > 0
