"""`tokcore why`, and the origins of a dataset's records."""

import shutil
from pathlib import Path

import pytest

import tokcore
from tests.exporting import packed_texts, pages
from tests.support import texts_in, write, write_jsonl, write_lines


def trail(cli, dataset, *flags):
    [found] = cli("why", dataset, *flags, "--json").json["trails"]
    return found


def fates(found):
    return [(Path(each["dataset"]).name, each["fate"], each.get("reason")) for each in found["stops"]]


@pytest.fixture
def chain(cli, small_units):
    """From a file of several units to text, to tokens, and to a packed mix. Gives the texts by line."""
    texts = pages(120, 12)
    texts[50], texts[70], texts[90], texts[110] = "Hi", texts[3], "two words", f"{texts[4]} more"
    lines = [f'{{"id": "doc-{line}", "text": "{text}"}}' for line, text in enumerate(texts, 1)]
    lines[100], lines[101] = '{"text": ', ""
    write_lines("raw/a.jsonl", lines)
    write_lines("other/a.jsonl", [f'{{"text": "{text}"}}' for text in pages(30, 12, seed=1)])
    flags = ("--keep-field", "id", "--min-words", 2, "--max-rejects", 1)
    cli("run", "--input", "raw", "--tokenizer", "none", *flags, "--output", "clean")
    cli("run", "--input", "clean", "--min-words", 3, "--output", "web")
    cli("run", "--input", "other", "--output", "code")
    cli("export", "code", "web", "--dedup", "--near-dedup", "--pack", 50, "--no-eos", "--shuffle", 1, "--output", "out")
    return dict(enumerate(texts, 1))


def test_a_line_is_followed_through_every_dataset(cli, chain):
    def of(line):
        return trail(cli, "out", "--line", f"raw/a.jsonl:{line}")

    kept = [("clean", "kept", None), ("web", "kept", None)]
    assert fates(of(51)) == [("clean", "dropped", "too_few_words")] and of(51)["stops"][0]["text"] == "Hi"
    assert fates(of(91)) == [kept[0], ("web", "dropped", "too_few_words")]
    assert fates(of(71)) == [*kept, ("out", "dropped", "duplicate")] and "line 4 " in of(71)["stops"][2]["evidence"]
    assert (of(111)["fate"], of(111)["reason"]) == ("dropped", "near_duplicate")
    assert of(101)["fate"] == "rejected" and "JSON" in of(101)["stops"][0]["evidence"]
    assert (of(102)["fate"], of(121)["fate"]) == ("absent", "absent")
    for line in (1, 60, 120):
        _, tokens, export = of(line)["stops"]
        assert [texts_in("web")[each] for each in tokens["records"]] == [chain[line]]
        rows = [packed_texts("out")[each] for each in export["records"]]
        assert len(rows) > 1 and "".join([rows[0][-1], *(row[0] for row in rows[1:])]) == chain[line]
    said = cli("why", "out", "--line", "raw/a.jsonl:71").out
    assert (
        said.startswith("raw/a.jsonl, line 71 is not in version 1 of out") and "by out, version 1, as duplicate" in said
    )


def test_an_id_leads_to_its_line_even_if_the_first_run_dropped_it(cli, chain):
    for line in (8, 51, 71, 91, 119):
        assert trail(cli, "out", "--id", f"doc-{line}") == trail(cli, "out", "--line", f"raw/a.jsonl:{line}")


def test_wrong_calls_name_their_cure(cli, chain):
    assert "Give more of its path" in cli("why", "out", "--line", "a.jsonl:1", code=2).err
    assert "Did you mean raw/a.jsonl?" in cli("why", "out", "--line", "raw/a.json:1", code=2).err
    assert "as in posts.jsonl:7" in cli("why", "out", "--line", "raw/a.jsonl:0", code=2).err
    assert "either --line FILE:N or --id" in cli("why", "out", code=2).err
    assert "Give --id-field one of id" in cli("why", "out", "--id", 1, "--id-field", "url", code=2).err
    assert "make it again with --keep-field" in cli("why", "code", "--id", 1, code=2).err
    assert tokcore.why("out", id="doc-0").trails == []


def test_it_follows_the_versions_that_were_exported_and_outlives_its_sources(cli, chain):
    before = trail(cli, "out", "--line", "other/a.jsonl:5")
    write_jsonl("other/a.jsonl", ["A new first line", *pages(30, 12, seed=1)])
    cli("run", "--input", "other", "--output", "code")
    now = trail(cli, "out", "--line", "other/a.jsonl:5")
    assert now["stops"] == before["stops"] and "has changed" in now["notes"][0]
    shutil.rmtree("code")
    assert fates(trail(cli, "out", "--line", "other/a.jsonl:5")) == [("code", "unknown", None), ("out", "kept", None)]


def test_a_line_inside_a_record_leads_to_that_record(cli):
    write("a.txt", "one\ntwo three\n\nfour\n\nfive six\nseven\n")
    cli("run", "--input", "a.txt", "--records", "paragraph", "--min-words", 2, "--output", "out")
    found = [tokcore.why("out", line=f"a.txt:{line}").trails[0] for line in range(1, 9)]
    assert [(each.line, each.fate) for each in found] == [
        *[(1, "kept")] * 2,
        (3, "absent"),
        (4, "dropped"),
        (5, "absent"),
        *[(6, "kept")] * 2,
        (8, "absent"),
    ]


def test_masked_and_excluded_text_is_not_shown(cli):
    question = "Which river runs past the old mill of Ann Arden in the spring?"
    texts = {"ann": question, "bob": "bob@corp.com", "cy": "Cy wrote this line", "di": "A line that is kept"}
    write_jsonl("a.jsonl", [{"id": name, "text": text} for name, text in texts.items()])
    steps = ("--step", "exclude ids=ids.txt", "--step", "mask_pii", "--min-words", 2)
    job = ("run", "--input", "a.jsonl", *steps, "--output", "a")

    def said():
        return "".join(cli("why", "out", "--line", f"a.jsonl:{line}").out for line in range(1, 5))

    write_lines("ids.txt", ["id", "cy"])
    cli(*job)
    cli("export", "a", "--decontaminate", write_lines("quiz.txt", [question]), "--output", "out")
    assert "Arden" in said() and "as exclude:id" in said() and "corp.com" not in said() and "Cy" not in said()
    write_lines("ids.txt", ["id", "cy", "ann"])
    cli(*job)
    assert "as contaminated" in said() and "Arden" not in said()
    cli("inspect", "out", "--html", "page.html")
    listings = [cli("inspect", "out", "--dropped", *how).out for how in ([], ["--json"])]
    for shown in (*listings, Path("page.html").read_text()):
        assert "contaminated" in shown and "Arden" not in shown


@pytest.mark.parametrize(
    "packing", [(), ("--pack", 50), ("--pack", 50, "--pack-mode", "best-fit", "--format", "parquet")]
)
def test_origins_hold_through_shuffles_slices_and_packing(cli, chain, packing):
    flags = (*packing, "--no-eos") if packing else ()
    cli("export", "web", *flags, "--shuffle", 2, "--shard-tokens", 1500, "--output", "rows")
    data = tokcore.open_dataset("rows").shuffled(5)[3::2].shuffled(6, epoch=1)
    for index, record in enumerate(data):
        text, origins = bytes(each - 1 for each in record["input_ids"].tolist() if each).decode(), data.origins(index)
        for origin, length in zip(origins, record.get("seq_lengths", [len(text)]), strict=True):
            assert origin["source"] == str(Path("raw/a.jsonl").resolve()) and text[:length] in chain[origin["line"]]
            text = text[length:]
    assert data.origins(-1) == origins


def test_a_loaders_step_can_be_traced(cli, chain):
    loader = tokcore.open_dataset("web").loader(4, seed=3, rank=1, world_size=2)
    loader.set_epoch(2)
    for step, batch in enumerate(loader):
        texts = [bytes(each - 1 for each in row if each).decode() for row in batch["input_ids"].tolist()]
        assert texts == [chain[origin["line"]] for [origin] in loader.origins(step)]
