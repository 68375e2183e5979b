"""The step `fasttext`, on models that fastText itself trains here."""

import os
import random
from pathlib import Path

import fasttext
import pytest

import tokcore
from tests.filtering import step, verdicts
from tests.pages import PLAIN
from tests.support import AS_CLUSTER, spawn, texts_in, write, write_jsonl, write_lines
from tokcore.core.errors import UsageError
from tokcore.steps.fasttext import _Classifier, labels_in

RUN = ("run", "--input", "in.jsonl", "--output", "out")
WORDS = {"good": PLAIN, "spam": ["buy", "cheap", "now", "free", "win"], "größe": ["der", "Fluss", "läuft", "über"]}
rng = random.Random(0)
TEXTS = ["", "\0\r\t", "🙂" * 50_000] + [
    "".join(rng.choice(WORDS[label]) + rng.choice(" \n") for label in rng.choices(list(WORDS), k=6)) for _ in range(200)
]


def train(folder, loss="softmax", quantize=None):
    rng = random.Random(1)
    lines = [f"__label__{label} {' '.join(rng.choices(WORDS[label], k=8))}" for label in list(WORDS) * 100]
    examples, path = write_lines(folder / "examples.txt", lines), str(folder / "model.bin")
    # Each thread sets a tenth of the first weights. With other numbers, fastText 0.9.2 leaves some of them unset.
    how = {"dim": 10, "epoch": 10, "lr": 0.5, "wordNgrams": 2, "bucket": 500, "thread": 10, "verbose": 0}
    model = fasttext.train_supervised(str(examples), loss=loss, **how)
    if quantize is not None:
        model.quantize(**quantize)
    model.save_model(path)
    return path


def passing(path, labels, least, texts=TEXTS):
    model, wanted = fasttext.load_model(path), {f"__label__{label}" for label in labels}
    scores = (zip(*model.predict(text.replace("\n", " "), k=-1), strict=True) for text in texts)
    return [any(label in wanted and score >= least for label, score in each) for each in scores]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("loss", "quantize"), [("softmax", None), ("ova", {}), ("hs", {"qnorm": True, "cutoff": 300, "dsub": 3})]
)
def test_it_keeps_what_fasttext_scores_highly_enough(tmp_path, loss, quantize):
    path = train(tmp_path, loss, quantize)
    for options, expected in (
        ("label=good", passing(path, ["good"], 0.65)),
        ("label=__label__spam min=0.1", passing(path, ["spam"], 0.1)),
        ("label=good,größe min=0.8", passing(path, ["good", "größe"], 0.8)),
        ("label=good max_chars=9", passing(path, ["good"], 0.65, [text[:9] for text in TEXTS])),
    ):
        assert [reason == "keep" for reason, _ in verdicts(TEXTS, f"fasttext model={path} {options}")] == expected
        assert 0 < sum(expected) < len(TEXTS)
    whole = Path(path).read_bytes()
    for size in (*range(4, 200, 7), *range(200, len(whole), 211), len(whole) - 1):
        with pytest.raises(UsageError, match="cut short"):
            labels_in(write(tmp_path / "cut.bin", whole[:size]), "cut.bin")


def test_steps_store_fasttexts_own_scores_and_share_a_model(cli, monkeypatch):
    loads, load = [], _Classifier.__init__
    monkeypatch.setattr(_Classifier, "__init__", lambda *given: loads.append(load(*given)))
    model = write("m.bin", Path(train(Path.cwd(), "ova")).read_bytes())
    write_jsonl("in.jsonl", TEXTS[3:])
    options = ("label=good field=quality", "label=spam min=0", "label=spam min=0 max_chars=9", "field=kind")
    cli(*RUN, *(f"--step=fasttext model={model} {each}" for each in options))
    judge = fasttext.load_model(str(model))

    def scores(text):
        labels, found = judge.predict(text.replace("\n", " "), k=-1)
        return {label.removeprefix("__label__"): score for label, score in zip(labels, found, strict=True)}

    for text, record in zip(TEXTS[3:], tokcore.open_dataset("out"), strict=True):
        own = scores(text)
        assert [record[name] for name in ("quality", "fasttext_spam")] == [own["good"], own["spam"]]
        assert record["fasttext_spam_2"] == scores(text[:9])["spam"]
        assert own[record["kind"]] == record["kind_score"] == max(own.values())
    assert len(loads) == 1
    cli("export", "out", "--top", "quality=30%", "--output", "best")
    assert len(texts_in("best")) == 60


def test_the_extra_gives_the_same_verdicts_as_the_whole_library(trained, tmp_path):
    judges = str(Path(fasttext.__file__).parents[1])
    path = os.pathsep.join(each for each in os.environ["PYTHONPATH"].split(os.pathsep) if each != judges)
    write_jsonl(tmp_path / "in.jsonl", TEXTS[3:])
    call = f"fasttext model={trained} label=good"
    done = spawn(*RUN, "--step", call, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path})
    expected = [text for text, passes in zip(TEXTS[3:], passing(trained, ["good"], 0.65)[3:], strict=True) if passes]
    assert f"fasttext:good {200 - len(expected)}" in done.stdout, done.stderr
    assert texts_in(tmp_path / "out") == expected


def test_the_model_travels_with_the_job_and_counts_in_the_definition(cli, trained, tmp_path, monkeypatch):
    from tokcore_beam.runners.cluster import ClusterRunner

    model, execute, extras = write("m.bin", Path(trained).read_bytes()), ClusterRunner.execute, []

    def without_the_launchers_file(runner, work):
        model.unlink()
        extras.extend(runner._extras)
        return execute(runner, work)

    monkeypatch.setattr(ClusterRunner, "execute", without_the_launchers_file)
    write_jsonl("in.jsonl", ["the river and the mill", "buy cheap now"])
    run = (*RUN, "--step", "fasttext model=m.bin label=good")
    cli(*run, *AS_CLUSTER)
    assert (texts_in("out"), extras) == (["the river and the mill"], ["fasttext"])
    assert "There is no file" in cli(*run, code=2).err
    Path(train(tmp_path, "hs")).rename("m.bin")
    assert "the file model of the step fasttext has changed" in cli(*run, code=1).err


def test_a_wrong_label_or_file_is_refused(trained, tmp_path):
    with pytest.raises(UsageError, match=r"no label god\. Did you mean good\? It has .*spam"):
        step(f"fasttext model={trained} label=god")
    for content in ("", "<html>Not found</html>"):
        with pytest.raises(UsageError, match="is no fastText model"):
            step(f"fasttext model={write(tmp_path / 'page.bin', content)} label=good")
    vectors, examples = str(tmp_path / "vectors.bin"), str(Path(trained).with_name("examples.txt"))
    fasttext.train_unsupervised(examples, dim=10, bucket=100, epoch=1, thread=10, verbose=0).save_model(vectors)
    with pytest.raises(UsageError, match="is no classifier"):
        step(f"fasttext model={vectors} label=good")
