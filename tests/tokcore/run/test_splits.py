import hashlib

import pytest

from tests.support import manifest_of, sentences, texts_in, write_lines

SPLITS = ("train", "val", "test")


def split_up(cli, output, texts, *options):
    cli("run", "--input", write_lines(f"{output}.txt", texts), "--output", output, "--split", *options)
    return {name: texts_in(output, name) for name in SPLITS}


def test_the_split_is_the_one_that_the_manual_describes(cli, small_units):
    texts, expected = sentences(2000), {name: [] for name in SPLITS}
    for text in texts:
        draw = int(hashlib.sha256(text.encode()).hexdigest()[:16], 16) / 2**64
        expected["test" if draw < 0.2 else "val" if draw < 0.3 else "train"].append(text)
    assert split_up(cli, "out", texts, "val=0.1,test=0.2") == expected
    assert 150 < len(expected["val"]) < 250


def test_a_record_stays_put_as_the_corpus_grows_and_copies_stay_together(cli):
    texts = sentences(500)
    before = split_up(cli, "a", texts, "val=0.1,test=0.1")
    after = split_up(cli, "b", sentences(200, 1) + texts[::-1] + texts, "test=0.1,val=0.1", "--format", "parquet")
    for name in SPLITS:
        assert before[name]
        assert sorted(text for text in after[name] if text.startswith("0.")) == sorted(before[name] * 2)


def test_a_split_that_gets_no_record_opens_empty(cli):
    assert split_up(cli, "out", ["one"], "val=1e-9,test=1e-9") == {"train": ["one"], "val": [], "test": []}
    assert len(manifest_of("out")["shards"]) == 1
    assert "val 0" in cli("inspect", "out", "--split", "val").out


@pytest.mark.parametrize(
    "split", ["val", "val=x", "val=0", "val=1", "a=0.6,b=0.6", "../x=0.1", "a=0.1,a=0.2", "train=0.5,a=0.1", "a=nan"]
)
def test_a_bad_split_is_refused(cli, split):
    assert "--split" in cli("run", "--input", write_lines("a.txt", "x"), "--output", "o", "--split", split, code=2).err
