"""Whatever is added, changed, deleted or cut short, a rerun ends equal to a clean run."""

import contextlib
import io
import itertools
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from tests.support import files_in, sentences, texts_in, write
from tokcore import storage
from tokcore.core.units import UnitSizes
from tokcore_beam.cli.main import main

pytestmark = pytest.mark.slow

ANY_SIZE = ("--tokenizer", "bytes", "--max-shrink", "100%")
names = st.sampled_from(["a.txt", "b.txt", "c/a.txt", "d.txt", "e.txt"])


def quietly(*arguments):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return main([str(each) for each in arguments])


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.home = Path(tempfile.mkdtemp())
        self.out, self.clock = self.home / "out", itertools.count(1)
        self.files, self.flags, self.whole = {}, [], []
        self.put("first.txt", 3, False)

    def run(self, output, workers=2):
        flags = [*self.flags, "--overwrite", "--min-words", 2, "--max-rejects", 99, "--workers", workers]
        return quietly("run", "--input", self.home / "in", "--output", output, *ANY_SIZE, *flags)

    def expected(self):
        return [text for name in sorted(self.files) for text in self.files[name] if " " in text]

    @rule(name=names, count=st.sampled_from([0, 2, 40, 250]), bad_line=st.booleans())
    def put(self, name, count, bad_line):
        now = next(self.clock)
        self.files[name] = sentences(count, now)
        content = "".join(text + "\n" for text in self.files[name]).encode() + b"caf\xe9\n" * bad_line
        os.utime(write(self.home / "in" / name, content), (now, now))

    @rule(name=names)
    def delete(self, name):
        if self.files.pop(name, None) is not None:
            (self.home / "in" / name).unlink()

    @rule(format=st.sampled_from(["bin", "parquet"]))
    def redefine(self, format):
        self.flags = ["--format", format]

    @rule(index=st.integers(0, 99))
    def lose_a_file(self, index):
        if paths := sorted(name for name in files_in(self.out) if name != "manifest.json"):
            (self.out / paths[index % len(paths)]).unlink()
            self.whole = []

    @rule(steps=st.integers(0, 40))
    def crash(self, steps):
        """After so many renames and deletions nothing more reaches the disk, not even the clean-up."""
        left = itertools.count(steps, -1)

        def mortal(function):
            def call(*arguments):
                if next(left) <= 0:
                    raise OSError("killed")
                return function(*arguments)

            return call

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(storage, "move", mortal(storage.move))
            patch.setattr(os, "remove", mortal(os.remove))
            self.run(self.out, workers=1)
        if self.whole:
            assert texts_in(self.out) in (self.whole, self.expected())
            self.whole = texts_in(self.out)

    @rule()
    def rerun(self):
        shutil.rmtree(self.home / "clean", ignore_errors=True)
        assert (self.run(self.out), self.run(self.home / "clean", workers=1)) == (0, 0)
        assert files_in(self.out) == files_in(self.home / "clean")
        self.whole = texts_in(self.out)
        assert self.whole == self.expected()

    @invariant()
    def the_published_dataset_verifies(self):
        assert not self.whole or quietly("verify", self.out) == 0

    def teardown(self):
        self.rerun()
        shutil.rmtree(self.home)


def test_any_history_ends_as_a_clean_run(small_units, monkeypatch):
    monkeypatch.setattr("tokcore.sources.reader.UNIT_SIZES", UnitSizes(4000, 4000, 500))  # Some files are grouped.
    run_state_machine_as_test(History, settings=settings(max_examples=12, stateful_step_count=20))
