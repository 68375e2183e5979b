import os

import pytest

from tests.support import write
from tokcore.core.errors import InputError
from tokcore.sources.files import find_files


@pytest.fixture
def names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def find(files, *inputs, output=None):
        for name in files:
            write(name, "text")
        return [file.name for file in find_files(inputs, output and str(tmp_path / output)).files]

    return find


def test_a_folder_is_read_in_sorted_order_without_markers(names):
    data = ["_part.txt", "a b.JSONL", "sub/deep/é.csv", "sub/z", "x[1].txt"]
    markers = ["_SUCCESS", ".DS_Store", "sub/.z.crc", "z.crc", ".git/config", "_temporary/0"]
    assert names([f"in/{name}" for name in [*markers, *reversed(data)]], "in") == data
    assert len(find_files(["in"]).skipped) == len(markers)


def test_globs(names):
    files = ["in[0]/x[1].txt", "in[0]/x1.txt", "in[0]/sub/y.txt"]
    assert names(files, "in[0]/x[1].txt") == ["x[1].txt"]
    assert names(files, "in[0]/**/*.txt") == ["sub/y.txt", "x1.txt", "x[1].txt"]


def test_a_file_is_listed_once_and_the_output_never(names):
    write("in/a.txt", "text")
    os.symlink("a.txt", "in/link.txt")
    os.symlink("..", "in/up")
    assert names(["in/out/b.txt"], "in/a.txt", "in/*.txt", "in", output="in/out") == ["a.txt"]


def test_equal_names_are_told_apart(names):
    assert names(["a/x.txt", "b/x.txt"], "a", "b") == ["x.txt", "b/x.txt"]


def test_what_cannot_be_read_fails(names):
    with pytest.raises(InputError, match=r"No input files at in/\*.jsonl"):
        names(["in/a.txt"], "in/*.jsonl")
    os.symlink("gone", "in/link")
    with pytest.raises(InputError, match="in/link is a broken link"):
        names([], "in")
    os.mkfifo("pipe")
    with pytest.raises(InputError, match="pipe or a device"):
        names([], "pipe")


@pytest.mark.parametrize(
    "odd",
    ["README.md", "readme.txt", "LICENSE", "LICENSE-MIT", "sub/dataset_info.json", "notes.md", "load.py", "a.md5"],
)
@pytest.mark.parametrize("data", ["train.txt", "sub/train-1.json.gz"])
def test_a_file_that_looks_like_no_data_is_named_and_both_cures_work(names, odd, data):
    with pytest.raises(InputError, match=f"in/{odd} does not look like data") as caught:
        names([f"in/{odd}", f"in/{data}"], "in")
    assert names([], str(caught.value).split("'")[1]) == [data]
    assert names([], "in", f"in/{odd}") == sorted([odd, data])


@pytest.mark.parametrize(
    "files", [["README.md", "guide.md"], ["LICENSE", "a.py"], ["license-plates.txt", "notice_1.txt"]]
)
def test_documents_and_code_can_be_the_data(names, files):
    assert names([f"in/{name}" for name in files], "in") == files


@pytest.mark.parametrize("pattern", ["data/*/*.txt", "data/**/*.txt", "data/**", "data/b/*.txt", "data/*/a.txt"])
def test_a_glob_fails_at_a_folder_that_it_cannot_read_unless_that_is_the_disks_own(tmp_path, monkeypatch, pattern):
    for folder in ("a", "b", "lost+found"):
        write(tmp_path / "data" / folder / "a.txt", "text")
    real, locked = os.scandir, ["lost+found"]

    def scandir(path):
        if os.path.basename(os.path.normpath(path)) in locked:
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)  # Permissions do not hold for root.
    assert str(tmp_path / "data/b/a.txt") in [file.path for file in find_files([str(tmp_path / pattern)]).files]
    locked.append("b")
    with pytest.raises(InputError, match=r"Cannot read .*data/b: .*Check its permissions"):
        find_files([str(tmp_path / pattern)])
