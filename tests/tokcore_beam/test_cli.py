import re

import numpy as np
import pytest

import tokcore_beam
from tests.support import imported_by, sentences, texts_in, write, write_lines
from tokcore.core.errors import UsageError
from tokcore_beam.cli import commands
from tokcore_beam.cli.flags import parse
from tokcore_beam.cli.main import command_named
from tokcore_beam.cli.terminal import print_rows
from tokcore_beam.runners.beam_private import COMMON, beam_flags, beam_switches


@pytest.mark.parametrize("command", [(), ("run",), ("inspect",)])
def test_help_imports_nothing_heavy(command):
    assert imported_by(*command, "--help") & {"apache_beam", "pyarrow", "rich", "jinja2"} == set()


def test_a_local_run_spares_the_libraries_that_only_other_pipelines_need(cli):
    imported = imported_by("run", "--input", write("a.txt", "one"), "--output", "out")
    assert imported & {"apache_beam", "beartype", "httplib2", "cryptography", "pandas"} == {"apache_beam"}


def test_only_a_table_imports_rich(cli):
    run = ("run", "--input", write("a.txt", "one"), "--output", "out")
    cli(*run)
    assert ["rich.table" in imported_by(*run, *how) for how in (["--json"], ["--quiet"], [])] == [False, False, True]


def test_a_table_aligns_wide_characters_and_leaves_text_as_it_is(capsys, monkeypatch):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
    markup, command = "[red]:smile:\\[/]", "train " + "--flag  value " * 50 + "end"
    rows = [(markup, "1", "中", markup), ("中文", "1,000", "x" * 90, ""), ("\x1b[1m", command), ("", "\u202e\n")]
    print_rows("[b]title", rows)
    assert capsys.readouterr().out.splitlines() == [
        "[b]title",
        f"  {markup}     1  {' ' * 88}中  {markup}",
        f"  中文             1,000  {'x' * 90}",
        rf"  \x1b[1m          {command}",
        r"                   \u202e\n",
    ]


def test_the_flags_that_are_taken_on_trust_are_beams():
    assert COMMON - beam_flags() == set()
    assert COMMON & beam_switches() == set()


@pytest.mark.parametrize(
    "flags",
    ["--save_main_session", "--no-pipeline-type-check", "--streaming true", "--project P", "--pickle_library dill"],
)
def test_a_flag_of_beams_takes_a_value_only_if_it_has_one(flags):
    call = parse("export", "x", commands.EXPORT, [*flags.split(), "A", "B", "--output", "out"])
    assert (call.options.datasets, call.beam_arguments[1:]) == (("A", "B"), flags.split()[1:])


GIVEN = ["--input", "a", "--output", "o", "--tokenizer", "bytes"]


def options(*given, command=commands.RUN):
    return parse("run", "x", command, given).options


def test_a_list_or_an_equal_value_may_be_repeated_and_a_value_may_be_dashes():
    request = options(*GIVEN, "--input", "b", "--output=o", "--separator", "---")
    assert (request.input, request.output, request.reading.separator) == (("a", "b"), "o", "---")


def test_a_value_may_be_two_dashes():
    assert options(*GIVEN, "--separator=--").reading.separator == "--"


@pytest.mark.parametrize(
    ("flags", "reason"), [("", None), ("--dropped", ""), ("--dropped --json", ""), ("--dropped empty --json", "empty")]
)
def test_a_reason_may_be_left_out(flags, reason):
    assert parse("inspect", "x", command_named("inspect"), ["out", *flags.split()]).options.dropped == reason


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--text-field t --text_field=u", "--text-template '{t} {u}'"),
        ("--split val=0.1 --split test=0.1", "--split takes one value, but was given 'val=0.1' and 'test=0.1'"),
    ],
)
def test_two_values_for_one_flag_are_refused(flags, said):
    with pytest.raises(UsageError, match=re.escape(said)):
        options(*GIVEN, *flags.split())


def test_a_job_file_cannot_have_a_key_in_both_spellings(cli):
    assert "both text-field and text_field" in cli("run", write("j.toml", 'text-field="a"\ntext_field="b"'), code=2).err


def test_a_template_gets_the_line_ends_that_the_shell_left_as_backslashes():
    template = options(*GIVEN, "--text-template", r"{a}\n\nA:\t{b} \\nabla \frac").reading.text_template
    assert template == "{a}\n\nA:\t{b} \\nabla \\frac"
    with pytest.raises(UsageError, match="begin with a line end"):
        options(*GIVEN, "--text-template", r"\nabla {a}")


def test_flags_add_to_a_job_files_lists_but_replace_its_input(cli):
    write("j.toml", 'input = "z"\nkeep_field = "id"\n[[steps]]\nuse = "mask_pii"')
    for command in (commands.RUN, commands.PREVIEW):
        added = options("j.toml", *GIVEN, "--step", "c4", "--keep-field", "url", command=command)
        assert [each.use for each in added.stepping.steps] == ["mask_pii", "c4"]
        assert (added.input, added.reading.keep_field) == (("a",), ("id", "url"))
    cleared = options("j.toml", *GIVEN, "--step", "c4", "--no-steps", "--no-keep-field")
    assert ([each.use for each in cleared.stepping.steps], cleared.reading.keep_field) == (["c4"], ())
    write("e.toml", 'datasets = "d"\noutput = "o"\ndecontaminate = ["/one"]')
    assert options("e.toml", "--decontaminate", "/two", command=commands.EXPORT).exporting.decontaminate == (
        "/one",
        "/two",
    )


def test_keywords_add_to_a_job_files_steps(cli):
    write("a.txt", "jo@corp.com")
    write("j.toml", 'input = "a.txt"\ntokenizer = "bytes"\n[[steps]]\nuse = "mask_pii"')
    tokcore_beam.run("j.toml", output="added", steps=[lambda text: text + "!"])
    tokcore_beam.run("j.toml", output="cleared", no_steps=True)
    assert (texts_in("added"), texts_in("cleared")) == (["email@example.com!"], ["jo@corp.com"])


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_an_unknown_flag_is_blamed_and_not_its_value(cli, command):
    assert "Unknown option --grep." in cli(command, "out", "--grep", "foo", "bar", code=2).err


def test_a_mistyped_command(cli):
    assert "Did you mean inspect?" in cli("inspcet", code=2).err


def test_inspect(cli, small_units):
    texts = sentences(500)
    cli("run", "--input", write_lines("a.txt", texts), "--output", "out")
    lengths = [len(text.encode()) for text in texts]
    report = cli("inspect", "out", "--json").json
    for name, share in (("min", 0), ("p50", 50), ("p90", 90), ("p99", 99), ("max", 100)):
        assert report["lengths"][name] == np.percentile(lengths, share, method="inverted_cdf")
    shown = cli("inspect", "out").out
    assert f"500 records, {sum(lengths):,} tokens" in shown
    assert texts[0] in shown


def test_inspect_traces_a_record_in_a_split_file_and_escapes_it(cli, small_units):
    cli("run", "--input", write("a.txt", "word\n\n" * 2000 + "red \x1b[31m\u202e\n"), "--output", "out")
    shown = cli("inspect", "out", "--record", 2000).out
    assert "a.txt, line 4001" in shown
    assert r"red \x1b[31m\u202e" in shown
    assert "2,001 records" in cli("inspect", "out", "--record", 2001, code=2).err


def test_inspect_needs_a_dataset(cli):
    assert "no manifest.json" in cli("inspect", ".", code=1).err
