"""Input from a mock of the Hugging Face Hub."""

import json

import pytest

from tests.support import manifest_of, sentences, texts_in, write
from tokcore import load_tokenizer
from tokcore.core.columns import TEXT
from tokcore.core.errors import InputError, StorageError, UsageError
from tokcore.sources import reader
from tokcore.sources.files import find_files
from tokcore.sources.options import ReadOptions

DATASET = "hf://datasets/owner/name"
RUN = ("run", "--input", f"{DATASET}/en/train-*", "--output", "out", "--tokenizer", "bytes", "--json")


def read(url):
    units = reader.plan_units(find_files([url]).files)
    blocks = [block for unit in units for block in reader.read_unit(unit, reader.Reading(ReadOptions()))]
    return [text for block in blocks for text in block.records[TEXT].to_pylist()]


def test_a_push_during_a_run_is_left_for_the_next_which_redoes_only_what_changed(cli, hub, small_units):
    first = hub.push({"en/train-0.txt": "old 0", "en/train-1.txt": "old 1", "en/test-0.txt": "x", "README.md": "x"})
    pushed = []

    def push_once_planned(target):
        if "/resolve/" in target and not pushed:
            pushed.append(hub.push({"en/train-1.txt": "new 1"}))

    hub.before = push_once_planned
    cli(*RUN)
    assert texts_in("out") == ["old 0", "old 1"]
    recorded = [(each["path"], each["commit"]) for each in manifest_of("out")["inputs"]]
    assert recorded == [(f"{DATASET}/en/train-{number}.txt", first) for number in (0, 1)]
    cli("verify", "out", "--sample", 2)
    assert cli(*RUN).json["units"] == {"processed": 1, "reused": 1, "removed": 0}
    assert texts_in("out") == ["old 0", "new 1"]
    hub.push({"README.md": "another card"})
    before = manifest_of("out")
    assert (cli(*RUN).json["units"]["processed"], manifest_of("out")) == (0, before)


def test_all_patterns_are_listed_at_one_commit(hub):
    commit = hub.push({"a/0.txt": "a", "b/0.txt": "b"})
    hub.before = lambda target: "/tree/" in target and hub.push({"b/1.txt": "late"}) and None
    files = find_files([f"{DATASET}/a", f"{DATASET}@main/b"]).files
    assert [(file.path, file.commit) for file in files] == [
        (f"{DATASET}/a/0.txt", commit),
        (f"{DATASET}@main/b/0.txt", commit),
    ]


@pytest.mark.parametrize(
    ("url", "text"),
    [
        ("hf://models/owner/name/*.txt", "top"),
        ("hf://owner/name/a.txt", "top"),
        (f"{DATASET}@refs/convert/parquet/en/train", "converted"),
        (f"{DATASET}@refs%2Fconvert%2Fparquet", "converted"),
    ],
)
def test_ways_to_name_a_repository(hub, url, text):
    hub.push({"a.txt": "top", "deep/b.txt": "deep"})
    hub.push({"en/train/0000.txt": "converted"}, "refs/convert/parquet")
    assert read(url) == [text]


def test_a_glob_enters_only_the_folders_that_it_can_match(hub):
    hub.push({"en/a.txt": "yes", "en-gb/b.txt": "too", "fr/c.txt": "no"})
    assert sorted(read(f"{DATASET}/en*/*.txt")) == ["too", "yes"]
    listed = {target.partition("/tree/")[2].partition("/")[2] for target, _ in hub.requests if "/tree/" in target}
    assert "en-gb" in listed and "fr" not in listed


@pytest.mark.parametrize(("expires", "lookups"), [(False, 1), (True, 2)])
def test_a_large_file_is_looked_up_once_and_only_the_hub_sees_the_token(hub, monkeypatch, expires, lookups):
    hub.token, texts = "hf_dummy", sentences(100_000)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    hub.push({"a.txt": "\n".join(texts)})

    def fetches():
        return [token for target, token in hub.requests if target.startswith("/cdn/")]

    hub.before = lambda target: setattr(hub, "signature", int(expires and len(fetches()) > 1))
    assert read(f"{DATASET}/a.txt") == texts
    assert sum("/resolve/" in target for target, _ in hub.requests) == lookups
    assert len(fetches()) > 2 and not any(fetches())


@pytest.mark.parametrize(
    "names", [("train-0.txt", "test-0.txt"), ("train/0.txt", "validation/0.txt"), ("a_train.txt", "a.dev.txt")]
)
def test_one_pattern_may_not_mix_splits(cli, hub, names):
    hub.push({f"en/{name}": name for name in names})
    run = ("run", "--tokenizer", "bytes", "--output", "out", "--input")
    assert "would mix a dataset's splits" in cli(*run, f"{DATASET}/en", code=1).err
    cli(*run, *(f"{DATASET}/en/{name[:-4]}*" for name in names))
    assert texts_in("out") == list(names)


def test_nor_in_a_downloaded_copy_where_other_names_are_no_sign(tmp_path):
    folder = str(tmp_path)
    for name in ("train-00000-of-00001.txt", "test/latest.txt"):
        write(f"{folder}/{name}", "x")
    assert len(find_files([folder], "out").files) == 2
    write(f"{folder}/test-00000-of-00001.txt", "x")
    with pytest.raises(InputError, match="would mix"):
        find_files([folder], "out")


def test_the_beginning_of_a_split_is_read_only_by_its_name(hub):
    hub.push({"en/partial-train/0000.txt": "first"}, "refs/convert/parquet")
    with pytest.raises(InputError, match="only the beginning"):
        read(f"{DATASET}@refs/convert/parquet/en")
    assert read(f"{DATASET}@refs/convert/parquet/en/partial-train") == ["first"]


def test_refusals_name_their_cure(hub, monkeypatch):
    hub.push({"a.txt": "x"})
    with pytest.raises(InputError, match="no dataset owner/name at v2"):
        read(f"{DATASET}@v2/a.txt")
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.before = lambda target: "/resolve/" in target and 429
    with pytest.raises(StorageError, match=r"The Hub limits requests\. .*HF_TOKEN"):
        read(f"{DATASET}/a.txt")
    hub.token = "hf_dummy"
    with pytest.raises(InputError, match="HF_TOKEN if it is private"):
        read(f"{DATASET}/a.txt")


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr("time.sleep", (seconds := []).append)
    return seconds


def failing_once(hub, number, status):
    hub.requests.clear()
    hub.before = lambda target: len(hub.requests) == number and status


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("path", ["en/a.txt", "en/*.txt"])
def test_an_error_on_any_one_request_is_waited_out(hub, waits, status, path):
    from huggingface_hub import HfFileSystem

    hub.reset, texts = 70, sentences(30_000)
    hub.push({"en/a.txt": "\n".join(texts)})
    read(f"{DATASET}/{path}")
    for number in range(1, len(hub.requests) + 1):
        HfFileSystem.clear_instance_cache()
        waits.clear()
        failing_once(hub, number, status)
        assert read(f"{DATASET}/{path}") == texts
        assert waits == [71 if status == 429 else 1]
        assert sum("/resolve/" in target for target, _ in hub.requests) <= 2


def test_a_signed_address_is_in_no_message(hub, waits, caplog):
    hub.push({"a.txt": "\n".join(sentences(30_000))})
    hub.before = lambda target: target.startswith("/cdn/") and 503
    with pytest.raises(StorageError, match="503") as error:
        read(f"{DATASET}/a.txt")
    assert "Signature" not in str(error.value) + caplog.text


VOCABULARY = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n"
CASED = {"vocab.txt": VOCABULARY, "tokenizer_config.json": json.dumps({"do_lower_case": False})}


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("number", range(1, 6))
def test_so_is_one_while_a_tokenizer_is_fetched(hub, waits, status, number):
    hub.push(CASED)
    failing_once(hub, number, status)
    assert load_tokenizer("owner/name").encode("a A") == [2, 5, 1, 3]


def test_a_tokenizer_that_came_without_its_configuration_is_not_taken_from_the_cache(hub, waits):
    from huggingface_hub import hf_hub_download

    hub.push(CASED)
    hf_hub_download("owner/name", "vocab.txt")
    hub.before = lambda target: 503
    with pytest.raises(UsageError, match="Cannot get the tokenizer"):
        load_tokenizer("owner/name")


def test_one_that_has_no_configuration_is(hub, waits):
    hub.push({"vocab.txt": VOCABULARY})
    load_tokenizer("owner/name")
    hub.before = lambda target: 503
    assert load_tokenizer("owner/name").encode("a A") == [2, 5, 5, 3]
