"""`tokcore build`."""

import json
import pickle
from pathlib import Path

import pytest

import tokcore
import tokcore_beam
from tests.exporting import pages
from tests.support import AS_CLUSTER, files_in, imports_beam, manifest_of, texts_in, write, write_jsonl, write_lines
from tokcore_beam.runners.local import LocalRunner

TOP = 'output = "out"\ntokenizer = "bytes"\n'
WEB = '[sources.web]\ninput = ["web"]\nmin_words = 3\nweight = 70\n'
CODE = '[sources.code]\ninput = ["code"]\nweight = 30\n'
EXPORT = "[export]\ndedup = true\nshuffle = 1\n"
MIX = TOP + WEB + CODE + EXPORT
UNWEIGHTED = '[sources.web]\ninput = ["web"]\n[sources.code]\ninput = ["code"]\n'
STEPS = """
def mark(text, tag) -> str:
    return f"{text} {tag}"

def logged(text) -> bool:
    with open("calls.log", "a") as log:
        log.write(text + "\\n")
    return True

def score(text):
    return {"quality": len(text) / 100}
"""


@pytest.fixture
def build(cli):
    """Web has 200 pages, a copy and two that are too short. Code has 300."""
    write_jsonl("web/a.jsonl", [*pages(200, 6), pages(200, 6)[0], "Hi", "Go on"])
    write_jsonl("code/a.jsonl", pages(300, 4, seed=1))
    write("steps.py", STEPS)
    return lambda text=MIX, *flags, **how: cli("build", write("recipe.toml", text), *flags, **how)


def step(tag, table="steps"):
    return f'[[{table}]]\nuse = "steps.py:mark"\ntag = "{tag}"\n'


def test_an_empty_path_is_not_the_recipes_own_folder(cli):
    recipe = write("jobs/recipe.toml", 'output = "out"\ntokenizer = "bytes"\n[sources.web]\ninput = ""\n')
    assert "--input is required" in cli("build", recipe, code=2).err


@pytest.mark.parametrize("runner", [[], pytest.param(AS_CLUSTER, marks=pytest.mark.slow)])
def test_it_writes_what_the_commands_do_one_by_one(cli, build, runner):
    build(MIX, *runner)
    cli("run", "--input", "web", "--min-words", 3, "--output", "own/web")
    cli("run", "--input", "code", "--output", "own/code")
    cli("export", "own/web", "own/code", "--weights", "70,30", "--dedup", "--shuffle", 1, "--output", "own/export")
    for name in ("web", "code", "export"):
        assert files_in(f"out/{name}", "train/*") == files_in(f"own/{name}", "train/*") != {}


def test_the_second_night_does_and_tells_only_what_has_changed(build):
    first = build(MIX, "--json").json
    web, tokens = first["sources"]["web"], sum(map(len, texts_in("out/export")))
    assert (web["counts"]["dropped"], web["dropped_by_export"]) == ({"too_few_words": 2}, {"duplicate": 1})
    assert web["asked_share"] == 0.7
    of_web = set(pages(200, 6)) & set(texts_in("out/export"))
    assert web["share"] == pytest.approx(sum(map(len, of_web)) / tokens, abs=1e-5)
    before = files_in("out")
    assert build(MIX, "--json").json["up_to_date"] and files_in("out") == before
    assert build().out.startswith("out is up to date\nweb, version 1: no change\n")
    write_lines("web/b.txt", [*pages(20, 6, seed=2), "No"])
    said = build().out
    lines = [" ".join(line.split()) for line in said.splitlines()]
    assert lines[1:5] == [
        "web, version 2: 1 file added",
        "read 224 +21",
        "dropped 3 +1 too_few_words",
        "written 221 +20",
    ]
    assert "code, version 1: no change" in lines and "where 30.0% was asked for" in said
    assert "export, version 2: made again" in said and tokcore.verify("out/export")


@pytest.mark.slow
def test_a_build_with_nothing_to_do_does_not_import_beam(build):
    build()
    assert not imports_beam("build", "recipe.toml")


def test_paths_are_relative_to_the_file_and_own_steps_follow_the_shared_ones(build, cli, monkeypatch):
    write("recipe.toml", TOP + step("shared") + '[sources.web]\ninput = "web"\n' + step("own", "sources.web.steps"))
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    cli("build", "../recipe.toml")
    assert texts_in("../out/web")[-1] == "Go on shared own"
    assert [each.name for each in Path("../out").iterdir()] == ["web"]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--output", "other")])
def test_a_source_reads_anothers_text_and_each_record_meets_the_shared_steps_once(build, cli, flags):
    write_jsonl("raw.jsonl", [{"body": text} for text in pages(50, 5)])
    shared = TOP + 'text_field = "body"\nmax_length = 200\nformat = "parquet"\n' + step("shared")
    later = '[sources.tokens]\ninput = ["out/clean"]\n' + step("own", "sources.tokens.steps")
    text = shared + later + '[sources.clean]\ninput = "raw.jsonl"\ntokenizer = "none"\n[export]\n'
    build(text, *flags)
    out = flags[1] if flags else "out"
    assert texts_in(f"{out}/export") == [f"{each} shared own" for each in pages(50, 5)]
    assert manifest_of(f"{out}/export")["format"] == "parquet" and Path("out").exists() == (not flags)
    assert tokcore.open_dataset(f"{out}/export").origins(7) == [{"source": str(Path("raw.jsonl").resolve()), "line": 8}]
    write_jsonl("raw.jsonl", [{"body": text} for text in pages(60, 5)])
    assert "would read what is new in clean" in build(text, "--dry-run", *flags).out
    assert build(text, "--json", *flags).json["export"]["counts"]["written"] == 60


CLEAN = '[sources.clean]\ninput = "web"\ntokenizer = "none"\n'


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (MIX.replace("min_words", "min_word"), "[sources.web]: unknown key min_word. Did you mean min_words?"),
        (MIX.replace("weight = 30", "wieght = 30"), "[sources.code]: unknown key wieght. Did you mean weight?"),
        (
            MIX.replace("weight = 30", "weights = 30"),
            "[sources.code]: weights does not belong here. Did you mean weight?",
        ),
        (MIX.replace("shuffle", "shufle"), "[export]: unknown key shufle. Did you mean shuffle?"),
        (MIX.replace("[export]", "[exports]"), "recipe.toml: unknown key exports. Did you mean export?"),
        (MIX.replace("tokenizer", "tokeniser"), "recipe.toml: unknown key tokeniser. Did you mean tokenizer?"),
        (MIX.replace("[sources.", "[source."), "has no table such as [sources.web]. It has source."),
        ("pack = 8\n" + MIX, "pack does not belong here. Put it under [export]."),
        (MIX + "min_words = 2", "[export]: min_words does not belong here. Put it with the sources."),
        (MIX + 'output = "x"', "[export]: output does not belong here. Put it at the top"),
        ("json = true\n" + MIX, "json does not belong here. Put it on the command line"),
        (MIX + 'datasets = ["x"]', "Leave out datasets"),
        (MIX + 'weights = "1,2"', "it has weights, and so do the sources"),
        (MIX.replace("weight = 30", ""), "[sources.code]: give it a number from 0 up as its weight"),
        (MIX.replace("weight = 30", 'weight = "a lot"'), "[sources.code]: give it a number from 0 up as its weight"),
        (MIX.replace('output = "out"', ""), "needs the folder that its datasets go into"),
        (MIX.replace("sources.code", "sources.Export"), "a source cannot be called 'Export'"),
        (MIX.replace("sources.code", 'sources."../up"'), "a source cannot be called '../up'"),
        (MIX.replace('input = ["code"]', ""), "[sources.code]: --input is required"),
        (MIX.replace('["code"]', '["kode"]'), "[sources.code]: No input files at"),
        (MIX.replace("shuffle = 1", "shuffle = -1"), "[export]: --shuffle cannot be -1"),
        (TOP + WEB + CODE + 'steps = ["steps.py:nothing"]\n', "[sources.code]: steps.py has no function 'nothing'"),
        (TOP + WEB + CODE + 'tokenizer = "elmo"\n', "out/web and "),
        (MIX + "pack = 64", "out/web would run together"),
        (MIX + 'top = "quality=30%"', "[export]: --top needs the field 'quality', which"),
        (MIX + 'decontaminate = "quiz.jsonl"', "[export]: No input files at"),
        (TOP + UNWEIGHTED + EXPORT + 'weights = "1,2,3"', "[export]: --weights has 3 weights for 2 datasets"),
        (MIX + 'weights_unit = "trained-tokens"', "[export]: --weights-unit trained-tokens needs labels"),
        (MIX + "append = true", "a mix draws its shares from whole sources"),
        (MIX.replace('["code"]', '["out/web"]'), 'It reads the source web, which needs tokenizer = "none"'),
        (MIX.replace('["code"]', '["."]'), "[sources.code]: its input would take in the datasets that"),
        (MIX.replace('["code"]', '["**/*.jsonl"]'), "[sources.code]: its input would take in the datasets that"),
        (MIX.replace('["code"]', '["o*"]'), "[sources.code]: its input would take in the datasets that"),
        (TOP + '[sources.a]\ninput = "out/b"\n[sources.b]\ninput = "out/a"', "read each other in a circle"),
        (
            TOP + step(1) + CLEAN + '[sources.b]\ninput = ["out/clean", "code"]',
            "Only some of its input has been through",
        ),
        (
            TOP + CLEAN + '[sources.b]\ninput = "out/clean"\nkeep_field = "url"',
            "[sources.b]: No input has a field 'url'",
        ),
    ],
)
def test_the_whole_file_is_checked_before_any_work(build, text, said):
    refusal = build(text, code=None)
    assert refusal.code and said in refusal.err and "tokcore-" not in refusal.err
    assert not Path("out").exists()


def test_a_mix_may_keep_its_held_out_splits_whole(build):
    build('split = "val=0.2"\n' + TOP + WEB + CODE + "[export]\nwhole_held_out = true")
    assert texts_in("out/export", "val") == texts_in("out/web", "val") + texts_in("out/code", "val")


def test_inputs_keep_their_order_and_a_version_of_a_source_is_that_source(build):
    build(TOP + CLEAN + '[sources.b]\ninput = ["code", "out/clean"]')
    assert texts_in("out/b")[:301] == [*pages(300, 4, seed=1), pages(200, 6)[0]]
    shared = TOP.replace('"out"', '"pinned"') + step("shared") + CLEAN
    build(shared)
    build(shared + '[sources.b]\ninput = "pinned/clean@1"\n[export]')
    assert texts_in("pinned/export")[-2:] == ["Hi shared", "Go on shared"]


def test_the_export_shares_the_runners_switches(build, monkeypatch):
    seen, execute = [], LocalRunner.execute

    def noting_the_flags(runner, work):
        seen.append(runner._beam_arguments)
        execute(runner, work)

    monkeypatch.setattr(LocalRunner, "execute", noting_the_flags)
    build(TOP + "no_steps = true\n[beam]\nno_use_public_ips = true\n" + CODE)
    assert seen == [["--no_use_public_ips"]] * 2


def test_the_check_calls_no_step_and_knows_the_fields_that_steps_add(build):
    build(TOP + 'steps = ["steps.py:logged"]\n' + CODE + EXPORT)
    assert Path("calls.log").read_text().splitlines() == pages(300, 4, seed=1)
    text = TOP + 'steps = ["steps.py:score"]\n' + CODE + '[export]\ntop = "quality=10%"'
    assert build(text, "--json", "--output", "scored").json["export"]["counts"]["written"] == 30


@pytest.mark.slow
@pytest.mark.parametrize("edit", [('["code"]', '["code"]\nmax_words = 9'), ("weight = 30", "weight = 20")])
def test_changed_options_are_refused_before_any_work_until_overwrite(build, edit):
    build()
    write_lines("web/b.txt", pages(5, 6, seed=2))
    before = files_in("out")
    assert "Give --overwrite" in build(MIX.replace(*edit), code=1).err and files_in("out") == before
    assert build(MIX.replace(*edit), "--overwrite", "--json").json["export"]["version"] == 2


def test_an_export_appends_unless_the_command_overwrites(build):
    text = TOP + 'overwrite = true\n[sources.web]\ninput = "web"\n[export]\nappend = true\n'
    build(text)
    write_lines("web/b.txt", ["A new page"])
    assert build(text, "--json").json["export"]["appended"] == 1
    write_lines("web/c.txt", ["Another page"])
    assert "export, version 3: appended to;" in build(text).out
    assert build(text + "shuffle = 1", "--json", "--overwrite").json["export"]["appended"] is None


def test_a_failed_source_leaves_the_export_alone_and_the_others_finished(build):
    build()
    published = files_in("out/export")
    write("web/b.jsonl", '{"text": "one two three"}\n{"text": \n')
    write_lines("code/b.txt", pages(5, 4, seed=3))
    said = build(code=1).err
    assert "[sources.web]" in said and "b.jsonl, line 2" in said and "kept for the next try: code." in said
    assert files_in("out/export") == published and len(texts_in("out/code")) == 305
    write_jsonl("web/b.jsonl", ["one two three"])
    result = build(MIX, "--json").json
    assert result["sources"]["code"]["units"]["processed"] == 0 and result["export"]["version"] == 2


@pytest.mark.parametrize("command", [("build", "--dry-run"), ("preview",)])
def test_it_says_whether_each_source_has_enough_for_its_weight(cli, build, command):
    web, code = sum(map(len, pages(200, 6))) + len(pages(200, 6)[0]), sum(map(len, pages(300, 4, seed=1)))
    write("recipe.toml", MIX + f"tokens = {2 * web}")
    mix = cli(*command, "recipe.toml", "--json").json["mix"]
    assert {name: (each["available"], each["enough"]) for name, each in mix["sources"].items()} == {
        "web": (web, False),
        "code": (code, True),
    }
    assert (mix["limited_by"], mix["largest"], mix["enough"]) == ("web", web * 10 // 7, False)
    assert f"not enough: has {web:,} tokens in train" in cli(*command, "recipe.toml").out
    write("recipe.toml", MIX + f"tokens = {2 * web}\nmax_epochs = 2")
    assert cli(*command, "recipe.toml", "--json").json["mix"]["enough"] and not Path("out").exists()


def test_plain_documents_that_get_labels_count_as_trained_tokens(build):
    text = TOP + CODE + '[export]\nlabels = true\nweights_unit = "trained-tokens"'
    for _ in ("from a sample", "from the published source"):
        mix = build(text, "--dry-run", "--json").json["mix"]
        assert mix["enough"] and mix["sources"]["code"]["available"] == sum(map(len, pages(300, 4, seed=1)))
        build(text)


def test_a_preview_scales_a_source_that_reads_a_sample_of_another(cli, build):
    write_lines("web/large.txt", pages(20_000, 8, seed=5))
    write("recipe.toml", TOP + CLEAN + '[sources.tokens]\ninput = "out/clean"')
    found = cli("preview", "recipe.toml", "--sample-bytes", 100_000, "--json").json["sources"]["tokens"]
    assert found["counts"]["written"] == pytest.approx(20_203, rel=0.05) and not found["sample"]["is_whole"]


def test_from_python(build, capsys):
    write("recipe.toml", MIX)
    assert tokcore_beam.preview("recipe.toml").mix.limited_by == "web"
    assert tokcore_beam.build(Path("recipe.toml"), dry_run=True).status == "planned" and not Path("out").exists()
    result = tokcore_beam.build("recipe.toml", workers=1)
    assert capsys.readouterr() == ("", "") and result.sources["code"].share == pytest.approx(0.3, abs=0.01)
    assert "web, version 1: 1 file added" in pickle.loads(pickle.dumps(result))._repr_html_()
    assert json.loads(build(MIX, "--json").out).keys() == vars(result).keys() - {"_paragraphs"}
    with pytest.raises(tokcore.TokcoreError, match="Did you mean overwrite"):
        tokcore_beam.build("recipe.toml", overwrit=True)


@pytest.mark.parametrize("command", ["run", "export", "verify"])
def test_the_other_commands_point_a_recipe_to_build(cli, command):
    assert "is a recipe. Give it to tokcore build" in cli(command, write("recipe.toml", MIX), code=2).err


@pytest.mark.slow
def test_a_recipe_in_a_bucket_and_the_answers_there(cli, build, store):
    text, export = MIX.replace('"out"', f'"{store.url}/out"') + "pack = 64\nno_eos = true", f"{store.url}/out/export"
    build(text)
    assert build(text, "--json").json["up_to_date"]
    [match] = cli("find", export, pages(200, 6)[41].upper(), "--json").json["matches"]
    assert {"source": match["source"], "line": 42} in tokcore.open_dataset(export).origins(match["record"])
    assert cli("why", export, "--line", "web/a.jsonl:201", "--json").json["trails"][0]["reason"] == "duplicate"
