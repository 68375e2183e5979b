"""Random histories of runs, rollbacks, tags, gc and checkouts, against a plain model."""

import pickle
import random
import time
from pathlib import Path

import pytest

import tokcore
import tokcore_beam
from tests.paging import lower_limits, shrink_units
from tests.support import files_in, sentences, texts_in, write_lines
from tokcore.dataset.versions import VersionGone

pytestmark = pytest.mark.slow

DAY = 86400


class Model:
    def __init__(self):
        self.now, self.newest, self.tags = 1e9, 0, {}
        self.texts, self.files, self.replaced = {}, {}, {}  # By kept version.

    def publish(self, texts, files):
        if texts != self.texts.get(self.newest):
            self.replaced[self.newest] = self.now
            self.newest += 1
        self.texts[self.newest], self.files[self.newest] = texts, files
        self.clear(7)

    def clear(self, days):
        for number in set(self.texts) - {self.newest, *self.tags.values()}:
            if self.now - self.replaced[number] >= days * DAY:
                del self.texts[number], self.files[number]


@pytest.mark.parametrize("seed", range(3))
def test_every_kept_version_stays_whole_and_nothing_else_stays(cli, monkeypatch, seed):
    shrink_units(monkeypatch)
    lower_limits(monkeypatch, shards=3, entries=2)
    rng, model, corpus, readers, checkouts = random.Random(seed), Model(), {}, [], {}
    monkeypatch.setattr(time, "time", lambda: model.now)
    for step in range(35):
        action = rng.choice(["run", "run", "rollback", "tag", "untag", "gc", "checkout"]) if step else "run"
        number, name = rng.choice(list(model.texts) or [0]), rng.choice("xy")
        model.now += rng.choice([1, 1, DAY, 3 * DAY])
        if action == "run":
            for each in rng.sample(range(6), rng.randrange(not step, 3)):  # Few contents, so that shards come back.
                write_lines(f"in/{each}.txt", texts := sentences(3, 2 * each + rng.randrange(2)))
                corpus[each] = texts
            if len(corpus) > 2 and rng.random() < 0.3:
                del corpus[(gone := rng.choice(list(corpus)))]
                Path(f"in/{gone}.txt").unlink()
            tokcore_beam.run(input="in", output="out", tokenizer="bytes", max_shrink="100%", workers=1)
            model.publish([text for each in sorted(corpus) for text in corpus[each]], files_in("out"))
            readers.append(pickle.dumps(tokcore.open_dataset("out")))
        elif action == "rollback":
            tokcore.rollback("out", number)
            model.publish(model.texts[number], model.files[number])
        elif action == "tag":
            model.tags[name] = tokcore.tag_version("out", number, name, move=True)
        elif action == "untag" and name in model.tags:
            assert tokcore.untag_version("out", name) == model.tags.pop(name)
        elif action == "gc":
            tokcore.gc_versions("out", keep_days=(days := rng.choice([0, 2, 7])))
            model.clear(days)
        elif action == "checkout":
            tokcore.checkout(f"out@{number}", f"still-{step}")
            checkouts[f"still-{step}"] = model.files[number]

        listed = tokcore.list_versions("out")
        assert [each.version for each in listed] == list(model.texts)
        assert {tag: each.version for each in listed for tag in each.tags} == model.tags
        assert files_in("out") == model.files[model.newest]
        assert {number: texts_in(f"out@{number}") for number in model.texts} == model.texts
        aside = files_in("out/_tokcore/versions", "*/**/*")
        needed = {path: data for files in model.files.values() for path, data in files.items()}
        assert needed.keys() - files_in("out").keys() <= aside.keys()
        assert {path for path in aside if path.startswith("train/")} <= needed.keys()
    for data in map(pickle.loads, readers):
        if data.version in model.texts:
            assert len(list(data)) == len(model.texts[data.version])
        else:
            with pytest.raises(VersionGone):
                data[0]
    assert all(tokcore.verify(f"out@{number}") for number in model.texts)
    assert {name: files_in(name) for name in checkouts} == checkouts
