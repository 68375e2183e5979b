"""--decontaminate."""

import calendar
import gzip
import json
import random
import textwrap

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from tests.exporting import drops_of, make, make_of_records, pages, shrink
from tests.support import BERT, GPT2, files_in, manifest_of, texts_in, write, write_jsonl, write_lines

ITEMS, PAGES = pages(8, 30, seed=1), pages(40, 40)


def words(text, start, stop):
    return " ".join(text.split()[start:stop])


def export(cli, *options, output="out", code=0):
    return cli("export", "a", "--decontaminate", *options, "--output", output, code=code)


def lines_dropped(cli, dataset="out"):
    return [each["line"] for each in drops_of(cli, dataset, "contaminated")]


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["bytes", GPT2, BERT])
def test_thirteen_shared_words_drop_a_document_and_twelve_do_not(cli, monkeypatch, tokenizer):
    leaks = [words(ITEMS[0], 0, 12), words(ITEMS[1], 5, 18), textwrap.fill(words(ITEMS[2], 17, 30).upper(), 20) + "!"]
    leaks += [
        words(ITEMS[3], 20, 30) + " " + words(ITEMS[4], 0, 10),
        words(ITEMS[5], 0, 7),
        words(ITEMS[5], 7, 30)[:40],
    ]
    texts = [f"{page} {leak}" for page, leak in zip(PAGES[:5], leaks, strict=False)] + leaks[5:] + PAGES[6:]
    make_of_records(cli, "a", texts, "--tokenizer", tokenizer, "--max-length", 400, "--pad", "--pad-token", "!")
    write_lines("items.txt", ITEMS)
    export(cli, "items.txt", output="whole")
    shrink(monkeypatch)
    export(cli, "items.txt")
    assert files_in("out", "_tokcore/dropped/*") == files_in("whole", "_tokcore/dropped/*")
    drops = drops_of(cli, "out", "contaminated")
    assert [each["line"] for each in drops] == [2, 3]
    assert drops[0]["evidence"].startswith(f'items.txt, line 2 has "{leaks[1]}')
    export(cli, "items.txt", "--decontaminate-ngram", 10, output="ten")
    assert lines_dropped(cli, "ten") == [1, 2, 3, 4]


def test_every_format_and_every_field_is_read(cli):
    make(cli, "a", [f"{page} {item}" for page, item in zip(PAGES, ITEMS, strict=False)] + PAGES[8:])
    write("e/a.jsonl.gz", gzip.compress(json.dumps({"id": 1, "choices": {"text": ["no", ITEMS[0]]}}).encode()))
    write("e/b.json", json.dumps([{"question": ITEMS[1]}], indent=2))
    write("e/c.csv", f'\ufeff,Question,answer\r\n0,"{ITEMS[2]}",A\r\n')
    write("e/d.csv", f"{ITEMS[3]},1,1,B\n{ITEMS[4]},2,3,C\n")  # As MMLU's, with no header.
    pq.write_table(pa.table({"n": [1], "turns": [[ITEMS[5]]]}), "e/e.parquet")
    pa.feather.write_feather(pa.table({"question": [ITEMS[6]]}), "e/f.arrow")
    write("e/g.txt", f"\n{ITEMS[7]}\n\n")
    assert "against 8 items" in export(cli, "e").out
    assert texts_in("out") == PAGES[8:]
    export(
        cli,
        "e/b.json",
        "e/c.csv",
        "e/a.jsonl.gz",
        "--decontaminate-field",
        "answer",
        "question",
        "choices.text.0",
        code=0,
        output="named",
    )
    assert lines_dropped(cli, "named") == [2, 3]
    for file in ("e/b.json", "e/e.parquet"):
        assert f"{file} has no text in 'prompt'" in export(cli, file, "--decontaminate-field", "prompt", code=1).err


def dropped_of(cli, items, texts, *options, tokenizer="bytes"):
    """The numbers of those `texts` that go, from 0."""
    make_of_records(cli, "a", [*texts, PAGES[-1]], "--tokenizer", tokenizer)
    lost = export(cli, write_jsonl("items.jsonl", items), "--json", *options).json["counts"]["dropped"]
    return [line - 1 for line in lines_dropped(cli)] if lost else []


@pytest.mark.slow
def test_stock_phrases_do_not_count_but_copies_of_one_leak_do(cli, monkeypatch):
    (licence,), title = pages(1, 20, seed=2), pages(1, 9, seed=3)[0]
    items = [{"q": f"{licence} {ITEMS[0]}"}, {"q": ITEMS[1], "a": title}]
    innocent = [f"{licence} {page} {title}" for page in PAGES[:11]] + [f"{licence} {words(ITEMS[0], 0, 2)}"]
    leaks = [f"{PAGES[20]} {ITEMS[0]}", *[f"{PAGES[21]} {words(ITEMS[1], 0, 14)}"] * 12]
    shrink(monkeypatch)
    assert dropped_of(cli, items, innocent + leaks) == list(range(12, 25))
    assert "2 with common phrases" in export(cli, "items.jsonl", output="again").out
    export(cli, "items.jsonl", "--decontaminate-common", 12, output="b")
    assert texts_in("b") == PAGES[-1:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("item", "leak"),
    [
        ({"q": ITEMS[0]}, ITEMS[0]),
        ({"q": ITEMS[0]}, f"{words(ITEMS[0], 0, 14)} other {words(ITEMS[0], 15, 30)}"),
        ({"id": "of set two", "q": words(ITEMS[0], 0, 9) + "?", "why": ITEMS[1]}, words(ITEMS[0], 0, 9)),
        ({"q": f"{words(ITEMS[0], 0, 15)}? {ITEMS[1]}"}, words(ITEMS[0], 0, 15)),
    ],
    ids=["whole", "a word changed", "short", "without its answer"],
)
def test_a_whole_question_is_no_stock_phrase_on_any_number_of_pages(cli, monkeypatch, item, leak):
    shrink(monkeypatch)
    texts = [f"{page} {leak}" for page in PAGES[:16]] + [f"{PAGES[17]} {words(leak, 0, 13)}"]
    assert dropped_of(cli, [item], texts) == list(range(17))


def test_the_answers_to_one_prompt_count_as_one_document(cli):
    records = [{"p": f"{words(ITEMS[0], 0, 15)} otherwise", "c": f" {page}"} for page in PAGES[:16]]
    fields = "--prompt-field", "p", "--completion-field", "c", "--tokenizer", GPT2
    make_of_records(cli, "a", [*records, {"p": PAGES[20], "c": " yes"}], *fields)
    export(cli, write_lines("items.txt", ITEMS))
    assert lines_dropped(cli) == list(range(1, 17))


BIRDS = "Which bird nests on sea cliffs?"
QUIZ = [
    {"question": BIRDS, "choices": ["the puffin in spring", "the barn owl", "the common swift"], "key": "A"},
    {"question": "Which metal was used to sheathe the hulls of old sailing ships?", "why": ITEMS[0]},
    {"question": "Can crabs swim?", "answers": "Some; Only those with flat hind legs can do it well"},
    {"question": "Name the largest gull", "answer": "the great black-backed one"},
    {"question": "Where do eels spawn?", "source": "https://example.org/wiki/a/list/of/fish/that/travel#eels"},
]


@pytest.mark.parametrize("tokenizer", ["bytes", GPT2, BERT])
def test_a_short_question_is_found_with_its_answer_and_not_in_passing(cli, tokenizer):
    leaks = [
        "From our pub quiz: Which metal was used to sheathe the hulls of old sailing ships? Answers next week.",
        f"Quiz night.\n{BIRDS}\nthe puffin in spring\nthe barn owl\nthe common swift",
        f"{BIRDS.upper()} (1) the common swift (2) the barn owl",
        "It is the puffin in spring, if you ever wondered which bird nests on sea cliffs.",
        f"{BIRDS} On our cliffs it is the puffin.",
        "Can crabs swim? Some.",
        "Can crabs swim? Yes, but only those with flat hind legs.",
        "Name the largest gull. Why, the great black-backed one.",
        "Question: Where do eels spawn?\nAnswer: Far away.",
    ]
    innocent = [
        f"{BIRDS} A guest asked that, and nobody knew.",
        "We saw the puffin in spring, and later the barn owl.",
        f"Can crabs swim? {PAGES[0]} Some.",
        "How far can crabs swim in some seas?",
        "Can crabs swim? Ask the barn owl or the common swift.",
        "See https://example.org/wiki/a/list/of/fish/that/travel#eels for more.",
    ]
    texts = [f"{page}. {text} {page}" for page, text in zip(PAGES, leaks + innocent, strict=False)]
    assert dropped_of(cli, QUIZ, texts, tokenizer=tokenizer) == list(range(len(leaks)))


@pytest.mark.slow
@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_a_short_question_is_found_as_a_whole_message(cli, train_on):
    exchanges = [("can crabs swim", f"Hardly, {number}.") for number in range(12)]
    exchanges += [("Hello", "Hello!", "Name the largest gull.", "I cannot.")]
    exchanges += [("How fast can crabs swim?", "Slowly."), ("Can crabs swim uphill?", "Some"), ("Who?", "the barn owl")]
    roles = ["user", "assistant"] * 2
    chats = [{"m": [{"role": r, "content": c} for r, c in zip(roles, each, strict=False)]} for each in exchanges]
    options = "--chat-field", "m", "--train-on", train_on, "--tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct"
    make_of_records(cli, "a", chats, *options)
    export(cli, write_jsonl("items.jsonl", QUIZ))
    assert lines_dropped(cli) == list(range(1, 14))
    assert drops_of(cli, "out", "contaminated")[0]["evidence"].endswith('"can crabs swim" as a whole message')


def test_a_short_question_is_found_as_a_whole_prompt(cli):
    prompts = ["Can crabs swim?", "Be brief.\nCan crabs swim?\nThank you.", "Can crabs swim far?"]
    fields = "--prompt-field", "p", "--completion-field", "c", "--tokenizer", GPT2
    make_of_records(cli, "a", [{"p": each, "c": " Hardly."} for each in prompts], *fields)
    export(cli, write_jsonl("items.jsonl", QUIZ))
    assert lines_dropped(cli) == [1, 2]


INSTRUCTION = "Read the question below and reply with only the letter of the best choice and nothing else."
TREES = ["oak", "ash", "elm", "yew", "fir", "pine", "birch", "beech", "rowan", "hazel", "alder", "larch"]


@pytest.mark.parametrize(
    ("layout", "count"),
    [("one string", 4), ("one string", 12), ("a field", 4), ("worked examples", 12), ("one record", 12)],
)
def test_what_many_items_share_is_no_evidence_and_hides_no_question(cli, layout, count):
    questions = [f"Does the {tree} keep its leaves through a northern winter?" for tree in TREES[:count]]
    shared = f"{INSTRUCTION}\nQ: {ITEMS[0]}?\nA: yes\nQ:" if layout == "worked examples" else INSTRUCTION
    items = [{"prompt": f"{shared} {each} A always B never"} for each in questions]
    if layout == "a field":
        items = [{"instruction": shared, "question": each} for each in questions]
    elif layout == "one record":
        items = [{"name": "trees", "items": items}]
    innocent = [f"{shared} Is a whale a fish? A yes B no", f"{shared} Does the oak float? A always B never"]
    leaks = [f"{shared} {questions[0]} A always B never", f"{PAGES[9]} {questions[3]} {PAGES[10]}"]
    assert dropped_of(cli, items, innocent + leaks) == [2, 3]


def test_the_short_questions_of_a_file_that_is_one_record_are_found(cli):
    examples = [{"input": words(page, 0, 6), "target": words(page, 6, 8)} for page in PAGES[:39]]
    texts = [f"{ITEMS[0]} {words(PAGES[5], 0, 8)}", f"{words(PAGES[5], 0, 6)} {words(PAGES[30], 6, 8)}"]
    assert dropped_of(cli, [{"examples": examples}], texts) == [0]


def test_an_answer_may_be_a_number_or_a_key(cli):
    items = [{"q": "What is 17 times 23?", "a": 391}, {"q": "Can owls swim?", "a": {"Only badly": 1, "Very well": 0}}]
    texts = ["What is 17 times 23? 391.", "Can owls swim? Only badly.", "What is 17 times 23? Guess."]
    assert dropped_of(cli, items, [f"{PAGES[0]} {each} {PAGES[1]}" for each in texts]) == [0, 1]


def test_a_question_with_a_row_for_each_answer_is_not_shared(cli):
    items = [{"q": ITEMS[0] + "?", "a": page} for page in PAGES[:16]]
    assert dropped_of(cli, items, [f"{PAGES[20]} {ITEMS[0]}", PAGES[21]]) == [0]


def test_runs_with_next_to_no_variety_are_no_evidence(cli):
    dull = [
        range(1, 15),
        range(1990, 2010),
        range(1500, 0, -100),
        [2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43],
        [0] * 20,
        ["true", "false", "false"] * 6,
        "abcdefghijklmnop",
        calendar.month_name[1:] + calendar.day_abbr[:],
    ]
    lists = [", ".join(map(str, each)) for each in [*dull, random.Random(0).sample(range(1000), 14)]]
    items = [
        {"task": page, "test": f"assert total([{each}]) == 91", "input": each}
        for page, each in zip(PAGES, lists, strict=False)
    ]
    assert dropped_of(cli, items, [f"{PAGES[20]} in total {each} {PAGES[21]}" for each in lists]) == [len(dull)]


@pytest.mark.parametrize(
    "question",
    [
        "นกชนิดใดทำรังอยู่บนหน้าผาริมทะเลและบินไปหาปลาในตอนเช้าของทุกวันตลอดฤดูร้อน",
        "តើសត្វស្លាបប្រភេទណាធ្វើសំបុកនៅលើច្រាំងថ្មក្បែរសមុទ្រហើយហើរទៅរកត្រីនៅពេលព្រឹករាល់ថ្ងៃ",
    ],
    ids=["Thai", "Khmer"],
)
def test_an_item_is_found_inside_text_with_no_spaces(cli, question):
    other = question[::-1]
    parted = "\u200b".join(textwrap.wrap(question, 5))
    assert dropped_of(cli, [{"q": question}], [other + question + other, parted, other + question[:15]]) == [0, 1]


def test_items_with_no_words_are_named(cli):
    make(cli, "a", PAGES, "--tokenizer", "bytes")
    said = export(cli, write_lines("items.txt", [ITEMS[0], "( [ ] )"]), "--quiet").err
    assert "1 of 2 items" in said and "items.txt, line 2" in said
    assert "nothing could match" in export(cli, write("signs.txt", "( [ ] )"), output="b", code=1).err


def test_the_items_define_the_export_and_a_bad_one_fails_it(cli):
    records = [{"text": page, "t": target} for page, target in zip(PAGES, ITEMS[:3] + PAGES[:37], strict=True)]
    make_of_records(cli, "a", records, "--target-field", "t")
    export(cli, write_jsonl("items.jsonl", ITEMS[:1]))
    assert export(cli, "./items.jsonl", "--json").json["up_to_date"]
    export(cli, write_jsonl("items.jsonl", ITEMS[:2]))
    assert lines_dropped(cli) == [1, 2]
    write("items.jsonl", json.dumps({"text": ITEMS[2]}) + '\n{"text": "cut')
    assert "items.jsonl, line 2: not valid JSON" in export(cli, "items.jsonl", code=1).err
    assert "No input files" in export(cli, "missing", code=1).err
    assert manifest_of("out")["counts"]["written"] == 38
