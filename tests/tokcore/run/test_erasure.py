"""A changed `exclude` list: what is redone, and what still holds the records."""

import os
import random
import shutil
from pathlib import Path

import apache_beam as beam
import pytest

import tokcore
import tokcore_beam
from tests.paging import lower_limits
from tests.support import AS_CLUSTER, files_in, texts_in, write, write_jsonl, write_lines
from tokcore.run import reuse

EXCLUDING = ("--step", "exclude ids=ids.txt")
JOB = ("run", "--input", "in", "--output", "out", "--workers", 1)
PEOPLE = {"a": ["ann", "al", "amy"], "b": ["bo", "bea", "ben"], "c": ["cy", "cat", "col"]}


def put(name, people):
    write_jsonl(f"in/{name}.jsonl", [{"id": f"{each}@corp.com", "text": f"Written by {each}."} for each in people])


def listing(*people):
    write_lines("ids.txt", ["id", *(f"{each}@corp.com" for each in people)])


@pytest.fixture
def night(cli, small_units):
    """Three files of a unit each. The function runs with these people listed, and gives the result."""
    for name, people in PEOPLE.items():
        put(name, people)

    def run(*people, flags=(), code=0):
        listing(*people)
        return cli(*JOB, *EXCLUDING, "--json", *flags, code=code).json

    return run


def holders(folder, text):
    """The files with this text, as it is or as the bytes tokenizer's ids."""
    forms = [text.encode(), *(b"".join((each + 1).to_bytes(n, "little") for each in text.encode()) for n in (2, 4))]
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return [path for path in files if any(form in path.read_bytes() for form in forms)]


def test_a_changed_list_redoes_only_the_units_that_it_touches(night):
    lists = [(), ("bo",), ("nobody", "bo"), ("cy", "bo"), ("cy",), ()]
    assert [night(*each)["units"]["processed"] for each in lists[:4]] == [3, 1, 0, 1]
    night(*lists[3], flags=("--output", "clean"))
    assert files_in("out") == files_in("clean") and not holders("out", "corp.com")
    assert [night(*each)["units"]["processed"] for each in lists[4:]] == [1, 1]
    assert len(texts_in("out")) == 9


@pytest.mark.slow
@pytest.mark.parametrize("is_huge", [False, True])
def test_any_lists_give_what_a_plain_filter_does(cli, small_units, monkeypatch, is_huge):
    """With two steps on one field, several ids a record, and files of several units."""
    if is_huge:
        lower_limits(monkeypatch, entries=2)
        monkeypatch.setattr(reuse, "MOST_CHECKED_SHARDS", 0)
        monkeypatch.setattr(reuse, "MOST_BYTES_ALONE", 0)
    rng = random.Random(0)
    records = [{"id": [f"p{rng.randrange(300)}" for _ in range(1 + n % 2)], "text": f"r{n}"} for n in range(400)]
    for start in (0, 200):
        write_jsonl(f"in/{start}.jsonl", records[start : start + 200])
    job = (*JOB, *EXCLUDING, "--step", "exclude ids=more.txt")
    lists = {"ids.txt": set(), "more.txt": set()}
    for _ in range(5):
        lists[rng.choice(sorted(lists))] ^= {f"p{rng.randrange(6)}" for _ in range(2)}
        for name, ids in lists.items():
            write_lines(name, ["id", *sorted(ids)])
        cli(*job, *(AS_CLUSTER if is_huge else ()))
        listed = set.union(*lists.values())
        assert texts_in("out") == [each["text"] for each in records if listed.isdisjoint(each["id"])]
    cli(*job, "--output", "clean")
    assert files_in("out") == files_in("clean")


def test_a_new_id_that_nearly_matches_is_refused_as_in_a_clean_run(cli, night):
    write_jsonl("in/d.jsonl", [{"id": "Dan", "text": "x"}])
    night()
    write("ids.txt", "dan\n")
    assert "d.jsonl, line 1 differs from it only in case" in cli(*JOB, *EXCLUDING, code=1).err


def test_a_list_may_take_half_of_the_dataset_but_hides_no_other_loss(night):
    night()
    everybody = [each for people in PEOPLE.values() for each in people]
    assert "5 more records, where the dataset has 9" in night(*everybody[:5], code=1)["error"]
    assert "over 10%" in night("bo", flags=("--max-shrink", "10%"), code=1)["error"]
    assert tokcore.gc_versions("out", excluded=True).removed == []
    assert night(*everybody[:4])["counts"]["written"] == 5
    write_jsonl("in/c.jsonl", [{"id": "x", "text": ""}] * 3)
    assert "of those written" in night(*everybody[:5], code=1)["error"]


def test_the_versions_that_hold_the_text_are_named_refused_and_removed(cli, night):
    night()
    put("b", ["bea", "ben"])
    night(flags=("--max-shrink", "50%"))
    put("b", ["new", "bea", "bo", "ben"])
    night()
    cli("versions", "tag", "out", 1, "paper")
    assert night("bo")["holding_excluded"] == [1, 3]
    assert "versions 1 and 3" in cli(*JOB, *EXCLUDING).out
    assert [each.version for each in tokcore.list_versions("out") if each.holds_excluded] == [1, 3]
    assert "b.jsonl, line 1" in cli("verify", "out@1").err
    cli("versions", "rollback", "out", 2)  # Its list is shorter, but the longer one still counts.
    for call in (("versions", "rollback", "out", 3), ("versions", "checkout", "out@paper"), ("export", "out@3")):
        said = cli(*call, *(() if "rollback" in call else ("--output", "other")), code=1).err
        assert "has since excluded" in said and "corp.com" not in said
    assert holders("out", "Written by bo.")
    assert "paper" in cli("versions", "gc", "out", "--excluded").out
    assert [each.version for each in tokcore.list_versions("out")] == [2, 4, 5]
    assert not holders("out", "Written by bo.")
    cli("verify", "out@4")


@pytest.mark.slow
def test_a_first_list_finds_them_in_versions_that_kept_no_ids(cli, night):
    cli(*JOB)
    cli("export", "out", "--output", "before")
    write("in/bad.jsonl", '{"id": "bo@corp.com", "text": "Cut short, by bo.')
    put("b", ["bea", "ben"])
    cli(*JOB, "--max-rejects", 1, "--max-shrink", "50%")
    assert night("bo", "cy", flags=("--overwrite", "--max-rejects", 1))["holding_excluded"] == [1, 2]
    assert "c.jsonl, line 1" in cli("verify", "before", code=1).err
    cli("versions", "gc", "out", "--excluded")
    assert not holders("out", "by bo.") + holders("out", "by cy.")


@pytest.mark.parametrize(("had_the_step", "holding"), [(False, [1]), (True, [])])
def test_a_record_that_another_step_drops_before_the_first_list_is_not_overlooked(cli, night, had_the_step, holding):
    earlier = ("--step", "where field=id not_equals=bo@corp.com")
    cli(*JOB, *(earlier if had_the_step else ()))
    cli("export", "out", "--output", "export")
    listing("bo")
    assert cli(*JOB, *earlier, *EXCLUDING, "--overwrite", "--json").json["holding_excluded"] == holding
    cli("versions", "gc", "out", "--excluded")
    assert not holders("out", "by bo.")
    assert bool(tokcore.verify("export")) == (not holders("export", "by bo.")) == had_the_step


def test_a_record_that_the_first_list_cannot_judge_is_not_overlooked(cli, night):
    write_jsonl(
        "in/d.jsonl", [{"id": "di@corp.com", "text": "Written by di."}, {"ID": "bo@corp.com", "text": "By bo."}]
    )
    cli(*JOB)
    assert night("nobody", flags=("--overwrite", "--max-rejects", 1))["holding_excluded"] == [1]
    cli("versions", "gc", "out", "--excluded")
    assert not holders("out", "By bo.")


@pytest.mark.parametrize("dataset", ["out@1", "export"])
def test_inspect_shows_no_record_of_a_version_that_holds_an_excluded_one(cli, night, dataset):
    night("nobody", flags=("--keep-field", "id"))
    cli("export", "out", "--output", "export")

    def shown():
        said = [cli("inspect", dataset, *how).out for how in (["--json"], ["--html", "page.html"])]
        return [*said, Path("page.html").read_text()]

    assert all("ann@corp.com" in each for each in shown())
    night("ann", flags=("--keep-field", "id"))
    assert not any("ann@corp.com" in each or "Written" in each for each in shown())
    assert "no record is shown" in shown()[1]
    assert "has since excluded" in cli("inspect", dataset, "--record", 0, code=1).err


def test_an_old_version_does_not_quote_what_it_dropped(cli, night):
    write_jsonl("in/d.jsonl", [{"id": "dan@corp.com", "text": "Secret"}])
    flags = ("--min-words", 2)
    night(flags=flags)
    assert "Secret" in cli("inspect", "out@1", "--dropped").out
    assert night("dan", flags=flags)["holding_excluded"] == []
    assert "Secret" not in cli("inspect", "out@1", "--dropped").out


@pytest.mark.slow
def test_an_export_whose_drops_quote_a_record_verifies_but_is_cleared(cli, night):
    night(flags=("--keep-field", "id"))
    export = ("export", "out", "--output", "export", "--where", "field=id not_equals=bo@corp.com", "--json")
    cli(*export)
    night("bo", flags=("--keep-field", "id"))
    assert "may quote" in cli("verify", "export").err
    assert cli(*export).json["holding_excluded"] == [1]


@pytest.mark.slow
def test_a_rollback_to_before_the_first_list_is_allowed_if_it_lacks_them(cli, night):
    people = Path("in/b.jsonl").rename("b.jsonl")
    cli(*JOB)
    people.rename("in/b.jsonl")
    night("bo", flags=("--overwrite",))
    cli("versions", "rollback", "out", 1)
    cli("export", "out", "--output", "export")
    assert cli("verify", "export").err == ""


_OTHER_EXPORTS = [("--shuffle", 1), ("--format", "nanogpt", "--no-eos"), ("--append",)]


@pytest.mark.parametrize(
    "how", [("--pack", 8, "--no-eos"), *(pytest.param(each, marks=pytest.mark.slow) for each in _OTHER_EXPORTS)]
)
def test_an_export_fails_until_it_is_made_again(cli, night, how):
    night()
    export = ("export", "out", "--output", "export", *how)
    cli(*export)
    night("bo", "ben")
    said = cli("verify", "export", code=1).err
    assert "b.jsonl, line 1" in said and "Run its export again" in said
    assert "corp.com" not in said and "Delete" not in said
    if "--append" in how:
        cli(*export, code=1)
    assert "gc export --excluded" in cli(*(each for each in export if each != "--append")).out
    cli("verify", "export")
    cli("versions", "rollback", "export", 1, code=1)
    cli("versions", "gc", "export", "--excluded")
    assert not holders("export", "by bo.") and holders("export", "bea")


def test_an_export_that_holds_none_of_them_passes(cli, night):
    write_jsonl("in/d.jsonl", [{"id": "dan@corp.com", "text": "Written by ann."}])
    night()
    cli("export", "out", "--output", "export", "--dedup")
    put("a", ["new", *PEOPLE["a"]])
    night("dan", "new")
    cli("verify", "export")
    cli("versions", "gc", "out", "--keep-days", 0)  # Now the lines of a.jsonl as it was cannot be judged.
    assert "may hold" in cli("verify", "export", code=1).err


def test_a_record_that_is_listed_and_deleted_from_the_input_at_once_is_found(cli, night):
    night()
    cli("export", "out", "--output", "export")
    put("b", ["bea", "ben"])
    assert night("bo", flags=("--max-shrink", "50%"))["holding_excluded"] == [1]
    assert "b.jsonl, line 1" in cli("verify", "export", code=1).err


def test_no_command_reads_a_version_of_text_that_holds_them(cli, night):
    night(flags=("--tokenizer", "none"))
    night("bo", flags=("--tokenizer", "none"))
    for call in (("preview",), ("vocab", "--size", "9"), ("train-tokenizer", "--vocab-size", "258")):
        assert "has since excluded" in cli(*call, "--input", "out@1", "--output", "new", code=1).err
    with pytest.raises(tokcore.TokcoreError, match="has since excluded"):
        tokcore_beam.ReadBlocks("out@1")


def test_a_users_own_pipeline_answers_to_the_list_of_the_text_that_it_read(cli, night):
    night(flags=("--tokenizer", "none"))
    with beam.Pipeline(runner="FnApiRunner") as pipeline:
        _ = pipeline | tokcore_beam.ReadBlocks("out") | tokcore_beam.Tokenize("bytes") | tokcore_beam.WriteShards("own")
    cli("verify", "own")
    night("bo", flags=("--tokenizer", "none"))
    assert "b.jsonl, line 1" in cli("verify", "own", code=1).err
    cli("versions", "gc", "out", "--excluded")
    assert "b.jsonl, line 1" in cli("verify", "own", code=1).err


@pytest.mark.slow
def test_whatever_was_made_from_the_dataset_answers_to_its_list(cli, night):
    night(flags=("--tokenizer", "none"))
    write("other.txt", "Other text.")
    cli("run", "--input", "other.txt", "--output", "plain")
    made = {
        "tokens": ("run", "--input", "out"),
        "mix": ("export", "plain", "tokens"),
        "again": ("export", "mix", "plain"),
        "fixed": ("versions", "checkout", "out@1"),
    }
    for name, call in made.items():
        cli(*call, "--output", name)
    night("bo", "cy", flags=("--tokenizer", "none"))
    for name in made:
        assert "b.jsonl, line 1" in cli("verify", name, code=1).err
    for call in (made["again"], ("run", "--input", "out@1"), ("export", "fixed")):
        assert "has since excluded" in cli(*call, "--output", "new", code=1).err
    for name in ("tokens", "mix", "again"):
        cli(*made[name], "--output", name)
        cli("verify", name)
        assert tokcore.gc_versions(name, excluded=True).removed == [1]
        assert not holders(name, "by bo.")
    shutil.rmtree("out")
    assert "Could not check" in cli("verify", "again").err


@pytest.mark.slow
def test_in_a_bucket(cli, night, store):
    source, export = f"{store.url}/out", f"{store.url}/export"
    night(flags=("--output", source))
    cli("export", source, "--output", export)
    result = night("bo", flags=("--output", source))
    assert (result["units"]["processed"], result["holding_excluded"]) == (1, [1])
    cli("verify", export, code=1)
    cli("versions", "gc", source, "--excluded")
    for name, content in store.files("out").items():
        write(os.path.join("fetched", name), content)
    assert not holders("fetched", "by bo.") and holders("fetched", "by bea.")
