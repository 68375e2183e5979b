"""A job that would lose much of the published dataset is refused."""

import gzip
import os
from pathlib import Path

import apache_beam as beam
import pytest

from tests.support import files_in, manifest_of, sentences, write, write_jsonl, write_lines
from tokcore_beam import ReadBlocks, Tokenize, WriteShards

OUT = ("--tokenizer", "bytes", "--output", "out")
RUN = ("run", "--input", "in", *OUT)


@pytest.fixture
def published(cli):
    for number, count in enumerate((10, 10, 18, 2)):
        write_lines(f"in/{number}.txt", sentences(count, number))
    cli(*RUN)
    return files_in("out", "train/*"), manifest_of("out")


@pytest.mark.parametrize("lose", [os.remove, lambda path: os.truncate(path, 0)])
@pytest.mark.parametrize(
    "more", [(), ("--dry-run",), ("--overwrite",), ("--overwrite", "--dtype", "uint16"), ("--rebuild",)]
)
def test_losing_over_a_tenth_is_refused(cli, published, lose, more):
    lose("in/1.txt")
    said = cli(*RUN, *more, code=1).err
    assert "from 40 records to 30, by 25%" in said and "in/1.txt" in said and "--max-shrink" in said
    assert (files_in("out", "train/*"), manifest_of("out")) == published
    cli(*RUN, *more, "--max-shrink", "24.9%", code=1)
    assert cli(*RUN, *more, "--max-shrink", "25%", "--quiet").err == ""


def test_a_small_loss_passes(cli, published):
    os.remove("in/3.txt")
    cli(*RUN, "--dry-run")
    assert "a share such as 10%" in cli(*RUN, "--max-shrink", "0.1", code=2).err
    cli(*RUN, "--max-shrink", "0%", code=1)
    assert cli(*RUN, "--json").json["counts"]["written"] == 38


def test_a_dry_run_counts_records_and_not_bytes(cli, published):
    write("in/2.txt.gz", gzip.compress(Path("in/2.txt").read_bytes()))
    os.remove("in/2.txt")
    assert cli(*RUN, "--dry-run", "--json").json["status"] == "planned"


def test_files_that_a_shell_no_longer_finds_are_a_loss_but_those_left_out_are_a_choice(cli, published):
    some = ("run", "--input", "in/0.txt", "in/1.txt", *OUT)
    cli(*some, code=1)
    cli(*some, "--overwrite")
    os.remove("in/1.txt")
    cli("run", "--input", "in/0.txt", *OUT, "--overwrite", code=1)


@pytest.mark.parametrize("change", [("--min-words", 9), ("--records", "file")])
def test_other_options_may_give_fewer_records(cli, published, change):
    assert cli(*RUN, "--overwrite", *change, "--json").json["counts"]["written"] < 20


def test_records_that_have_lost_their_text_are_a_loss(cli):
    write_jsonl("in/a.jsonl", sentences(10))
    cli(*RUN)
    write_jsonl("in/a.jsonl", [*sentences(5), *[{"text": None}] * 5])
    assert "by 50% of those written" in cli(*RUN, code=1).err


def test_a_users_own_pipeline_is_guarded_too(cli, published):
    def run(**options):
        with beam.Pipeline(runner="FnApiRunner") as pipeline:
            _ = pipeline | ReadBlocks("in") | Tokenize("bytes") | WriteShards("out", overwrite=True, **options)

    os.remove("in/1.txt")
    with pytest.raises(Exception, match="from 40 records to 30"):
        run()
    run(max_shrink="25%")
    assert manifest_of("out")["counts"]["written"] == 30
