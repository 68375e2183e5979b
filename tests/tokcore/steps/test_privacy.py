"""What a step masked or excluded is in no file and no page that tokcore writes."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import tokcore
from tests.chats import answer, calls, result, system, user
from tests.support import write, write_jsonl, write_lines

SECRET, MASK = "skipper@harbour.org", "email@example.com"
JOB = ("--input", "a.jsonl", "--tokenizer", "bytes")
EVERYTHING = "{{ tools|tojson }}{{ note }}{% for m in messages %}{{ m|tojson }};{% endfor %}"
STEPS = f'''
import re, pyarrow.compute as pc, tokcore
def scrub(text):
    return re.sub(r"\\w+@\\w+\\.org", "{MASK}", text)
def scrub_blocks(block: tokcore.Block):
    return block.with_texts(pc.replace_substring(block.texts, "{SECRET}", "{MASK}"))
def scrub_long(text):
    return len(text) > 25 and scrub(text)
def hide_author(text, author):
    return text.replace(author, "{MASK}")
def hide_all_but_al(text, author):
    return author != "Al" and hide_author(text, author)
def scrub_if_there(text):
    return scrub(text) if "@" in text else True
def scrub_early(text):
    if "@" not in text:
        return True
    return scrub(text)
def scrub_block(block: "Block"):
    texts = block.texts.to_pylist()
    return block.with_texts([scrub(each) for each in texts]) if "@" in "".join(texts) else block
def only_prose(text):
    assert "@" not in text
    if len(text) > 99:
        return True
    return "." in text or not text
def copy(text, author):
    return {{"author": author}}
def prefix(text):
    return "summarize: " + " ".join(text.lower().split())
def cut(text):
    return text[:300]
def no_signs(text):
    return re.sub(r"[^\\w ]", "", text)
def from_field(text, author):
    return author
def parse(text):
    return text.split("=")[1]
def not_short(text):
    return len(text) > 25
'''
MASKERS = ["mask_pii", "s.py:scrub", "s.py:scrub_blocks", "s.py:scrub_long", "s.py:hide_author fields=author"]


@pytest.fixture(autouse=True)
def step_file(cli):
    write("s.py", STEPS)


def text_of(ids):
    return bytes(each - 1 for each in ids if each > 0).decode()


def all_that_is_shown(cli, *job):
    """The dataset's files, its report, and what inspect and preview print."""
    calls = [("inspect", "out", "--html", "report.html"), ("inspect", "out", "--dropped"), ("preview", *job)]
    shown = [cli(*call, *how).out for call in calls for how in ((), ("--json",))]
    for path in filter(Path.is_file, [Path("report.html"), *Path("out").rglob("*")]):
        shown.append(str(pq.read_table(path).to_pylist() if path.suffix == ".parquet" else path.read_bytes()))
    return "\n".join(shown)


@pytest.mark.parametrize("step", MASKERS)
def test_a_mask_reaches_the_target_and_kept_fields_at_any_depth(cli, step):
    def record(address):
        fields = {"to": address, "cc": [{"at": address, "n": 1}, None], "seen": {address: [address]}, "id": "A-1"}
        return {"text": "A text that is long, and has no address.", "target": f"Ask {address}.", **fields}

    write_jsonl("a.jsonl", [record(SECRET) | {"author": SECRET}])
    kept = ("to", "cc", "seen", "id", "text")
    done = cli(
        "run", *JOB, "--target-field", "target", "--keep-field", *kept, "--step", step, "--output", "out", "--json"
    )
    (found,) = tokcore.open_dataset("out")
    assert {name: found[name] for name in kept} | {"target": text_of(found["labels"])} == record(MASK)
    assert list(done.json["counts"]["changed"].values()) == [1]


@pytest.mark.parametrize("step", MASKERS)
def test_a_mask_reaches_every_part_of_a_conversation(cli, step):
    def record(address):
        call = {"function": {"name": "send", "arguments": {"to": [address], address: 1}}}
        messages = [system(f"Odd\n\x1e\n{address}\x1e"), user("Hello") | {"name": address}]
        messages += [answer("", tool_calls=[call], reasoning=address), result({"sent": address}), answer(address)]
        tools = [{"name": "send", "description": f"As {address}."}]
        return {"m": messages, "tools": tools, "chat_template_kwargs": {"note": f"By {address}."}, "author": SECRET}

    write("t.jinja", EVERYTHING)
    chat = (*JOB, "--chat-field", "m", "--chat-template", "t.jinja", "--train-on", "all")
    for address, more in ((SECRET, ("--step", step)), (MASK, ())):
        write_jsonl("a.jsonl", [record(address)])
        cli("run", *chat, *more, "--output", address)
    masked, expected = (text_of(tokcore.open_dataset(each)[0]["input_ids"]) for each in (SECRET, MASK))
    assert masked == expected and masked.count(MASK) > 8


@pytest.mark.parametrize("step", ["prefix", "cut", "no_signs", "from_field fields=author", "parse", "scrub reach=text"])
def test_a_step_that_does_something_else_leaves_the_other_strings_alone(cli, step):
    target, name = f"The  Answer, {SECRET}. " * 30, "Doc-1"
    write_jsonl("a.jsonl", [{"text": "A=B, c", "target": target, "id": name, "author": "me"}])
    cli("run", *JOB, "--target-field", "target", "--keep-field", "id", "--step", f"s.py:{step}", "--output", "out")
    (found,) = tokcore.open_dataset("out")
    assert (text_of(found["labels"]), found["id"]) == (target, name)


def test_a_kept_copy_of_the_text_follows_it_and_reach_decides_the_rest(cli):
    write_jsonl("a.jsonl", [{"text": "A, b", "id": "Doc-1"}])
    for reach, expected in (("", "Doc-1"), ("reach=all", "Doc1")):
        cli(
            "run",
            *JOB,
            "--keep-field",
            "text",
            "id",
            "--step",
            f"s.py:no_signs {reach}",
            "--output",
            "out",
            "--overwrite",
        )
        assert [(each["text"], each["id"]) for each in tokcore.open_dataset("out")] == [("A b", expected)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps", [["mask_pii"], ["s.py:scrub"], ["s.py:scrub_long"], ["words min_words=3", "s.py:scrub"]]
)
def test_no_log_or_page_quotes_what_a_step_would_mask(cli, steps):
    good = json.dumps({"text": "A text that is long enough to stay.", "y": 1})
    bad = [{"text": SECRET, "y": 1}, {"text": "a b c", "y": SECRET}, {SECRET: 1}, {"text": {SECRET: "a"}, "y": 1}]
    write_lines("a.jsonl", [good, *map(json.dumps, bad), f'{{"text": "{SECRET}'])
    job = (*JOB, "--label-field", "y", "--label-type", "int", "--min-words", 3, *(f"--step={each}" for each in steps))
    said = cli("run", *job, "--output", "out", code=1).err
    assert "a.jsonl, line 3: the label (not shown) is no int" in said
    counts = cli("run", *job, "--max-rejects", 4, "--output", "out", "--json").json["counts"]
    assert (sum(counts["dropped"].values()), sum(counts["rejected"].values())) == (1, 4)
    shown = all_that_is_shown(cli, *job)
    assert SECRET not in shown and "line 2" in shown
    assert (f'"{MASK}"' in shown) == (steps == ["mask_pii"])


def test_a_rejected_conversation_is_not_quoted(cli):
    write(
        "t.jinja",
        "{% for m in messages %}{{ raise_exception(m.content) if m.role == 'system' }}{{ m.content }};{% endfor %}",
    )
    chats = [
        [user("Q"), answer("A")],
        [user(SECRET), calls("Oslo")],
        SECRET,
        [{"role": SECRET, "content": "a"}],
        [system(SECRET)],
    ]
    write_jsonl("a.jsonl", [{"m": each} for each in chats])
    job = (*JOB, "--chat-field", "m", "--chat-template", "t.jinja", "--step", "s.py:not_short", "--max-rejects", 4)
    write("s.py", "def not_short(text):\n    return True\n")
    assert sum(cli("run", *job, "--output", "out", "--json").json["counts"]["rejected"].values()) == 4
    assert SECRET not in all_that_is_shown(cli, *job)


@pytest.mark.parametrize(("order", "quotes_others"), [(1, True), (-1, False)])
def test_an_excluded_record_is_never_quoted(cli, order, quotes_others):
    write("ids.txt", "jo\n")
    texts = [
        ("jo", "Private, and long enough."),
        ("jo", "Private"),
        ("al", "Short"),
        ("al", "Public, and long enough."),
    ]
    write_lines(
        "a.jsonl", [*(json.dumps({"id": who, "text": text}) for who, text in texts), '{"id": "jo", "text": "Private']
    )
    job = (*JOB, *("--step=exclude ids=ids.txt", "--step=words min_words=2")[::order], "--max-rejects", 1)
    cli("run", *job, "--output", "out")
    shown = all_that_is_shown(cli, *job)
    assert "Private" not in shown and ("Short" in shown) == quotes_others


def test_a_filter_of_the_users_hides_no_drop(cli):
    write_jsonl("a.jsonl", ["Short", "A text that is long enough to stay."])
    cli("run", *JOB, "--step", "s.py:not_short", "--output", "out")
    assert '"Short"' in cli("inspect", "out", "--dropped").out


@pytest.mark.parametrize("later", [(), ("s.py:copy fields=author",)])
@pytest.mark.parametrize("mask", ["scrub_if_there reach=all", "scrub_if_there", "scrub_early", "scrub_block"])
def test_a_mask_reaches_a_field_although_no_text_needs_it(cli, mask, later):
    steps = [f"s.py:{mask}", *later]
    write_jsonl("a.jsonl", [{"text": "No address.", "author": SECRET}])
    stored = ("--keep-field", "author") if len(steps) == 1 else ()
    cli("run", *JOB, *(f"--step={each}" for each in steps), *stored, "--output", "out")
    assert tokcore.open_dataset("out")[0]["author"] == MASK


def test_a_filter_never_gets_a_records_other_strings(cli):
    write_jsonl("a.jsonl", [{"text": "No address.", "author": SECRET}])
    cli("run", *JOB, "--step", "s.py:only_prose", "--keep-field", "author", "--output", "out")
    assert tokcore.open_dataset("out")[0]["author"] == SECRET


def test_records_that_share_a_line_with_a_reject_are_masked_by_their_own_fields(cli):
    records = [{"text": f"By {name}.", "author": name, "note": f"Ask {name}.", "id": 1} for name in ("Al", "Bo", "Cy")]
    write("a.json", json.dumps([{"text": "It has no id."}, *records]))
    write("ids.txt", "nobody\n")
    steps = ("--step", "exclude ids=ids.txt", "--step", "s.py:hide_all_but_al fields=author")
    cli("run", "--input", "a.json", *steps, "--keep-field", "note", "--max-rejects", 1, "--output", "out")
    assert [each["note"] for each in tokcore.open_dataset("out")] == [f"Ask {MASK}."] * 2
