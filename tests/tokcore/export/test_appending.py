"""--append: what it refuses, the formats that it works with, and an append that is interrupted."""

import json
import shutil
from pathlib import Path

import pytest

import tokcore
import tokcore_beam
from tests.exporting import drops_of, make, make_of_records, packed_texts, pages, shrink, two_nights
from tests.support import files_in, ids_in, manifest_of, sentences, texts_in, write, write_jsonl, write_lines
from tokcore import storage
from tokcore.shards.folder import Folder
from tokcore_beam.runners.local import LocalRunner

APPEND = ("export", "a", "--output", "out", "--append")
ITEM = "which of the seven moons was named after the ferryman of the old river"


def remake(cli, texts, *options):
    return make(cli, "a", texts, "--max-shrink", "100%", *options)


def refusal(cli, *options, call=APPEND):
    """What it says. The export must be as it was."""
    before = files_in("out")
    said = cli(*call, *options, code=1).err
    assert "Cannot append" in said
    assert files_in("out") == before
    return said


def test_one_command_serves_every_night(cli):
    texts, call = sentences(60), (*APPEND, "--shuffle", 1)
    remake(cli, texts[:30])
    assert "Wrote out" in cli(*call).out
    first = texts_in("out")
    assert "out is up to date" in cli(*call).out
    remake(cli, texts)
    assert "would get the new documents" in cli(*call, "--dry-run").out
    assert "30 of 30 new documents, in 1 new shard" in cli(*call).out
    now = texts_in("out")
    assert now[:30] == first and now[30:] != texts[30:] and sorted(now[30:]) == sorted(texts[30:])
    assert sorted(path.name for path in Path("out/train").glob("*.bin")) == [
        Path(each["path"]).name for each in manifest_of("out")["shards"]
    ]
    assert tokcore_beam.export(datasets=["a"], output="out", shuffle=1, append=True).up_to_date
    # A source that has moved, and is written in another format, has nothing new.
    cli("run", "--input", "a.txt", "--output", "b", "--format", "parquet")
    result = tokcore_beam.export(datasets=["b"], output="out", shuffle=1, append=True)
    assert (result.up_to_date, result.appended, texts_in("out")) == (True, 0, now)
    for output in ("out", "clean"):
        cli("export", "a", "--output", output, "--shuffle", 1)
    assert files_in("out") == files_in("clean")


def test_a_source_that_has_lost_or_changed_documents_is_refused(cli):
    records = [{"text": text, "score": [number]} for number, text in enumerate(sentences(20))]
    options = ("--keep-field", "score", "--max-shrink", "100%")
    make_of_records(cli, "a", records, *options)
    cli(*APPEND)
    more = [{"text": "new", "score": [0]}] * 3
    cases = {
        "2 documents that it had when it was exported (a.jsonl is smaller": records[:-2],
        "1 document that it had when it was exported, such as that of a.jsonl, line 20": records[:-1] + more,
        "such as that of a.jsonl, line 1,": [records[0] | {"score": [7]}, *records[1:], *more],
    }
    for message, now in cases.items():
        make_of_records(cli, "a", now, *options)
        assert message in (said := refusal(cli)) and "Leave out --append" in said


def test_other_options_and_sources_are_refused(cli):
    cli("export", remake(cli, ["one"]), make(cli, "b", ["two"]), "--output", "out")
    assert "b is no longer among its sources" in refusal(cli)
    assert "--dedup was not given, now on" in refusal(cli, "--dedup")
    assert "Leave one of them out" in cli(*APPEND, "--overwrite", code=2).err
    assert "it is no export" in cli("export", "a", "--output", "b", "--append", code=1).err


def test_a_source_that_was_given_twice_must_be_given_twice_again(cli):
    cli("export", remake(cli, ["one"]), "a", "--output", "out")
    assert "a is no longer among its sources" in refusal(cli)


@pytest.mark.parametrize(
    ("options", "cause"), [(("--tokens", 5), "a mix"), (("--format", "nanogpt", "--no-eos"), "one file a split")]
)
def test_what_cannot_grow_is_refused_on_the_first_night(cli, options, cause):
    remake(cli, ["one", "two"])
    assert cause in cli(*APPEND, *options, code=1).err
    assert not Path("out").exists()


@pytest.mark.slow
def test_an_export_that_lacks_what_is_needed_is_refused_and_can_be_made_again(cli):
    remake(cli, ["one", "one"])
    cli(*APPEND, "--dedup")
    remake(cli, ["one", "one", "two"])
    shutil.copytree("out", "whole")
    for pattern in ("train/*.bin", "_tokcore/dropped/*", "_tokcore/taken-*", "_tokcore/kept/*identity*"):
        next(Path("out").glob(pattern)).unlink()
        assert "damaged" in refusal(cli, "--dedup")
        shutil.copytree("whole", "out", dirs_exist_ok=True)
    manifest = manifest_of("out")
    manifest["other_files"] = [each for each in manifest["other_files"] if "/tokenizer-" in each["path"]]
    write("out/manifest.json", json.dumps(manifest))
    assert "an earlier release" in refusal(cli, "--dedup")
    cli(*APPEND[:-1], "--dedup")
    remake(cli, ["one", "one", "two", "three"])
    cli(*APPEND, "--dedup")
    assert texts_in("out") == ["one", "two", "three"]


def test_a_new_item_is_refused_only_if_a_published_document_has_it(cli):
    texts, options = pages(6, 20), ("--decontaminate", "items.txt")
    write_lines("items.txt", [ITEM])
    remake(cli, texts[:3])
    cli(*APPEND, *options)
    write_lines("items.txt", [ITEM, texts[4]])
    remake(cli, texts)
    cli(*APPEND, *options)
    assert texts_in("out") == [*texts[:4], texts[5]]
    write_lines("items.txt", [ITEM, texts[4], texts[1]])
    assert "would now drop 1 published document, such as a.txt, line 2" in refusal(cli, *options)


@pytest.mark.slow
def test_a_phrase_is_common_by_the_documents_of_every_night(cli):
    [item, *others] = pages(5, 40)
    texts = [f"{other} {' '.join(item.split()[:14])}" for other in others]
    options = ("--decontaminate", write_lines("items.txt", [item]), "--decontaminate-common", 2)
    remake(cli, ["one", *texts[:2]])
    cli(*APPEND, *options)
    remake(cli, ["one", *texts[:3]])
    cli(*APPEND, *options)
    assert texts_in("out") == ["one", texts[2]]
    assert [each["line"] for each in drops_of(cli, "out", "contaminated")] == [2, 3]


def test_equal_documents_on_one_line_are_told_apart_by_their_number(cli):
    for texts in (["x", "y", "x"], ["x", "y", "x", "x", "z"]):
        cli("run", "--input", write("a.json", json.dumps([{"text": text} for text in texts])), "--output", "a")
        cli(*APPEND)
    assert texts_in("out") == ["x", "y", "x", "x", "z"]


def test_evidence_names_no_record_that_has_moved(cli):
    write_lines("in/m.txt", ["one", "one"])
    for name in ("m", "a"):
        write_lines(f"in/{name}.txt", [name, name])
        cli("run", "--input", "in", "--output", "a")
        cli(*APPEND, "--dedup")
    evidence = [each["evidence"] for each in drops_of(cli, "out", "duplicate")]
    assert evidence == ["repeats m.txt, line 1", "repeats a.txt, line 1 (train record 0 of a)"]


@pytest.mark.slow
def test_a_new_held_out_prompt_loses_to_a_published_one_of_another_source(cli):
    def make_of(name, prompts, *options):
        records = [{"prompt": prompt, "completion": f" by {name}"} for prompt in prompts]
        fields = ("--prompt-field", "prompt", "--completion-field", "completion", "--eos-token", "|")
        cli("run", "--input", write_jsonl(f"{name}.jsonl", records), "--output", name, *fields, *options)

    prompts = sentences(40)
    for mine, theirs in (
        (prompts[:10], prompts[10:20]),
        (prompts[:30], [*prompts[10:20], *prompts[:10], *prompts[20:]]),
    ):
        make_of("a", mine)
        make_of("b", theirs, "--split", "val=0.5")
        cli("export", "a", "b", "--output", "out", "--append")
    held_out = {text.removesuffix(" by b|") for text in texts_in("b", "val")}
    assert all(held_out.intersection(prompts[start : start + 10]) for start in (0, 10, 20))
    assert {text.removesuffix(" by b|") for text in texts_in("out", "val")} == held_out - {*prompts[:10]}
    from_a = {text.removesuffix(" by a|") for text in texts_in("out") if text.endswith("a|")}
    assert from_a == {*prompts[:10]} | ({*prompts[10:30]} - held_out)


@pytest.mark.parametrize("mode", ["concat", "best-fit"])
def test_new_documents_are_packed_into_rows_of_their_own(cli, mode):
    options = ("--pack", 4, "--pack-mode", mode, "--no-eos")
    for texts in (["abc", "de"], ["abc", "de", "fg", "h"]):
        remake(cli, texts)
        cli(*APPEND, *options)
    first = [["abc", "d"], ["e"]] if mode == "concat" else [["abc"], ["de"]]
    assert packed_texts("out") == [*first, ["fg", "h"]]
    assert manifest_of("out")["counts"]["padding"] == 4
    assert tokcore.verify("out")


CHATS = [{"messages": [{"role": "user", "content": t}, {"role": "assistant", "content": t * 2}]} for t in sentences(6)]
PAIRS = [{"prompt": text, "chosen": " yes", "rejected": " no"} for text in sentences(6)]
SCORED = [{"text": text, "about": {"tags": [text]}, "score": 1} for text in pages(6, 20)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("records", "made_with", "options"),
    [
        (CHATS, ("--tokenizer", "none", "--chat-field", "messages", "--format", "jsonl"), ()),
        (PAIRS, ("--prompt-field", "prompt", "--chosen-field", "chosen", "--rejected-field", "rejected"), ()),
        (
            SCORED,
            ("--tokenizer", "none", "--keep-field", "score", "about"),
            ("--dedup-lines", "--where", "field=score min=1"),
        ),
        (SCORED, ("--max-length", 200, "--pad", "--label-field", "score"), ("--format", "parquet")),
        (SCORED, (), ("--format", "olmo", "--eos-token", "|")),
    ],
)
def test_appends_in_the_order_of_the_source_hold_what_one_export_does(cli, records, made_with, options):
    options = (*options, "--dedup", "--near-dedup")
    for now in (records[:3] * 2, records[:3] * 2 + records):
        make_of_records(cli, "a", now, *made_with, *(("--eos-token", "|") if records is PAIRS else ()))
        cli(*APPEND, *options)
    cli("export", "a", "--output", "once", *options)
    assert repr(list(tokcore.open_dataset("out"))) == repr(list(tokcore.open_dataset("once")))
    assert manifest_of("out")["counts"] == manifest_of("once")["counts"]
    assert manifest_of("out")["export"]["sources"] == manifest_of("once")["export"]["sources"]
    assert len(manifest_of("out")["shards"]) == 2 and tokcore.verify("out")


@pytest.mark.slow
def test_an_append_goes_on_from_a_version_that_was_rolled_back_to(cli):
    for texts in (["one"], ["one", "bad"]):
        remake(cli, texts)
        cli(*APPEND, "--dedup")
    cli("versions", "rollback", "out", 1)
    remake(cli, ["one", "two", "one"])
    cli(*APPEND, "--dedup")
    assert (texts_in("out"), texts_in("out@2")) == (["one", "two"], ["one", "bad"])


@pytest.mark.slow
def test_a_stream_grows_but_not_by_a_shard_that_its_trainer_fails_on(cli):
    texts, options = pages(20), ("--format", "llmc", "--eos-token", "|")
    remake(cli, texts[:10])
    cli(*APPEND, *options)
    remake(cli, texts[:11])
    assert "too few for a batch" in refusal(cli, *options)
    remake(cli, texts)
    cli(*APPEND, *options)
    assert texts_in("out") == [f"|{text}" for text in texts]
    assert tokcore.verify("out")


@pytest.mark.slow
def test_an_append_that_is_stopped_anywhere_ends_as_one_that_was_not(cli, monkeypatch):
    call = two_nights(cli)
    shrink(monkeypatch, most_pieces=2)
    shutil.copytree("out", "clean")
    before, write_file = ids_in("out"), Folder.write
    assert cli(*call, "--output", "clean", "--json").json["counts"]["dropped"] == {"duplicate": 7, "near_duplicate": 1}
    for allowed in range(20, 10_000, 7):  # Each attempt goes on from the last, and gets further.
        left = iter(range(allowed))

        def write_or_stop(folder, path, data, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt
            return write_file(folder, path, data)

        with monkeypatch.context() as patch:
            patch.setattr(Folder, "write", write_or_stop)
            code = cli(*call, "--output", "out", code=None).code
        assert ids_in("out") in (before, ids_in("clean")) and tokcore.verify("out")
        if not code:
            break
    assert allowed > 30 and files_in("out") == files_in("clean")


@pytest.mark.slow
def test_a_stage_that_is_repeated_after_its_files_were_freed_changes_nothing(cli, monkeypatch):
    call, with_bands = two_nights(cli), []
    shrink(monkeypatch, most_pieces=2)
    shutil.copytree("out", "clean")
    cli(*call, "--output", "clean")

    def execute(_, work):
        for count in range(1, len(work.stages) + 1):
            for stage in work.stages[:count]:
                stage.perform()
            if list(Path("out/_tokcore/work/export").glob("bands-*")):
                with_bands.append(stage.name)

    monkeypatch.setattr(LocalRunner, "execute", execute)
    cli(*call, "--output", "out")
    assert with_bands == ["Sign", "SignEarlier"] and files_in("out") == files_in("clean")


@pytest.mark.slow
@pytest.mark.parametrize("store", ["s3", "gcs"], indirect=True)
def test_an_append_in_a_bucket_writes_what_one_on_a_disk_does(cli, store):
    for home in (".", store.url):
        cli(*two_nights(cli, f"{home}/a", f"{home}/out"), "--output", f"{home}/out")
    stored = {name for name in storage.list_files(f"{store.url}/out") if not name.startswith("_tokcore/versions/")}
    assert stored == files_in("out").keys()
    assert ids_in(f"{store.url}/out") == ids_in("out")
    assert tokcore.verify(f"{store.url}/out")
