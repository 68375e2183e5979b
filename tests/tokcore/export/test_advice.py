"""The commands that an export prints are run by a shell, with a stand-in for the trainer that shows its arguments.

The lines of Python that need torch are run in tests/trainers.
"""

import glob
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tokcore
from tests.exporting import advice_of, make
from tests.support import BERT, GPT2, ids_in, model, sentences, write

ENDED = ("--eos-token", "|")


def arguments_given(command):
    for name in ("train_gpt2cu", "bin/python", "bin/torchrun"):
        write(name, '#!/bin/sh\nprintf "%s\\n" "$@"\n').chmod(0o755)
    path = {"PATH": f"{Path('bin').resolve()}:{os.environ['PATH']}"}
    return subprocess.check_output(command, shell=True, text=True, env=path).splitlines()


def flat(rows):
    return [each for row in rows for each in row]


@pytest.mark.parametrize("name", ["val", "held-out"])
def test_nanogpt_finds_both_splits_and_a_block_that_fits(cli, name):
    make(cli, "a", sentences(60), *ENDED, "--split", f"{name}=0.2")
    command = advice_of(cli, "a", "--output", "my out", "--format", "nanogpt")["nanoGPT"]
    for _ in range(2):
        given = dict(each.split("=") for each in arguments_given(command)[1:])
    for file, split in (("train.bin", "train"), ("val.bin", name)):
        ids = np.fromfile(os.path.join("data", given["--dataset"], file), np.uint16)  # As train.py has it.
        assert ids.tolist() == flat(ids_in("a", split)) and len(ids) > int(given["--block_size"]) > 64
    assert tokcore.verify("my out")


def test_llmc_gets_the_held_out_split_and_a_batch_that_fits(cli):
    make(cli, "a", sentences(60), *ENDED, "--split", "held-out=0.2")
    words = arguments_given(advice_of(cli, "a", "--output", "my [out]", "--format", "llmc")["llm.c"])
    given = dict(zip(words[::2], words[1::2], strict=True))
    for flag, split in (("-i", "train"), ("-j", "held-out")):
        [shard] = glob.glob(given[flag])
        assert np.fromfile(shard, "<i4", 3)[2] == len(flat(ids_in("a", split))) > int(given["-b"]) * int(given["-t"])
    assert given["-e"] == "d12"  # GPT-2's weights would make no sense of these ids.


@pytest.mark.parametrize("format", ["nanogpt", "llmc"])
def test_no_command_is_printed_for_a_trainer_that_lacks_its_validation_split(cli, format):
    assert list(advice_of(cli, make(cli, "a", ["one"], *ENDED), "--output", "out", "--format", format)) == ["note"]


def test_megatron_gets_every_shard_and_a_cache_outside_the_dataset(cli):
    make(cli, "a", sentences(90), *ENDED, "--split", "held-out=0.2,test=0.2")
    advice = advice_of(cli, "a", "--output", "out", "--shard-tokens", 900)
    flags = " ".join(arguments_given(f"torchrun {advice['Megatron']}")).split("--")[1:]
    given = {name: values for name, *values in map(str.split, flags)}
    for flag, split in (("train", "train"), ("valid", "held-out"), ("test", "test")):
        prefixes = given.pop(f"{flag}-data-path")[1::2]
        assert flat(np.fromfile(f"{each}.bin", "<i4").tolist() for each in prefixes) == flat(ids_in("a", split))
    assert given == {"data-cache-path": ["megatron-cache"]}
    printed = subprocess.check_output([sys.executable, "-c", f"{advice['PyTorch']}; print(len(data))"])
    assert int(printed) == len(ids_in("a"))


@pytest.mark.parametrize(
    ("name", "made_with", "options", "is_advised"),
    [
        (GPT2, (), (), False),
        (GPT2, ("--eos",), (), True),
        (BERT, (), (), True),
        (BERT, ("--no-special-tokens",), (), False),
        (GPT2, ("--eos",), ("--pack", 50), False),
        (GPT2, ("--eos",), ("--labels",), False),
    ],
)
def test_megatron_is_advised_only_for_bare_documents_that_end_in_a_marker(cli, name, made_with, options, is_advised):
    make(cli, "a", ["one.", "two."], "--tokenizer", model(name), *made_with)
    assert ("Megatron" in advice_of(cli, "a", "--output", "out", *options)) == is_advised
