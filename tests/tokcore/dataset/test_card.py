"""The card, read by huggingface_hub. tests/trainers/test_hub.py has `datasets` load it."""

import ast
import re
import shutil
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from huggingface_hub import DatasetCard
from huggingface_hub.utils import filter_repo_objects
from markdown_it import MarkdownIt

import tokcore
from tests.exporting import make, make_of_records, pages
from tests.manual import PAGES
from tests.support import GPT2, ROOT, files_in, model, sentences, write, write_jsonl, write_lines
from tokcore.core.errors import UsageError


def uploaded_from(folder):
    """The content of what the manual's recipe would send."""
    call = re.search(r"upload_folder\(.*?\n\)", PAGES["training.md"].read_text(), re.DOTALL)[0]
    given = {each.arg: ast.literal_eval(each.value) for each in ast.parse(call).body[0].value.keywords}
    names = [str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()]
    chosen = filter_repo_objects(
        names, allow_patterns=given["allow_patterns"], ignore_patterns=given["ignore_patterns"]
    )
    return {name: Path(folder, name).read_bytes() for name in chosen}


def test_an_upload_has_no_local_path_and_nothing_that_was_dropped(cli, tmp_path):
    texts = pages(12, 30)
    shutil.copytree(model(GPT2), "hidden/tokenizer")
    write("hidden/own.py", "def short(text, note):\n    return len(text) > 20\n")
    write_lines("hidden/ids.txt", ["hidden-id"])
    write_lines("hidden/benchmark.txt", [texts[0]])
    records = [*({"text": text, "id": "a"} for text in texts), {"text": "hidden", "id": "b"}, {"id": "hidden"}]
    write_jsonl("hidden/in/posts.jsonl", [*records, {"text": f"hidden {texts[1]}", "id": "hidden-id"}])
    steps = ("--step", "exclude field=id ids=hidden/ids.txt", "--step", "hidden/own.py:short note=hidden")
    run = ("run", "--input", "hidden/in", "--format", "parquet", "--max-rejects", 1, "--output", "hidden/out", *steps)
    for more in ([], pages(2, 30, seed=1)):  # The second version keeps the first one's files.
        write_jsonl("hidden/in/more.jsonl", [{"text": text, "id": "c"} for text in [texts[2], *more]])
        cli(*run, "--tokenizer", "hidden/tokenizer")
    cli("export", "hidden/out", "--decontaminate", "hidden/benchmark.txt", "--format", "parquet", "--output", "mix")
    for folder, words in (("hidden/out", "1 as `exclude"), ("mix", "1 as `contaminated`")):
        write(f"{folder}/notes.txt", "hidden")
        sent = uploaded_from(folder)
        shards = [f"train/{path.name}" for path in Path(folder, "train").iterdir()]
        assert sorted(sent) == sorted(["README.md", *shards]) and words in sent["README.md"].decode()
        assert [
            name for name, data in sent.items() if re.search(f"hidden|{tmp_path.name}".encode(), name.encode() + data)
        ] == []
        assert all(pq.read_schema(f"{folder}/{name}").names == ["input_ids"] for name in shards)


def test_it_tells_how_the_data_was_made(cli):
    options = ("--tokenizer", GPT2, "--eos", "--min-words", 3, "--step", "where field=n min=2", "--split", "val=0.3")
    records = [{"text": text, "n": number} for number, text in enumerate([*pages(20, 5), "short"])]
    make_of_records(cli, "a", records, *options)
    cli("export", "a", "--output", "out", "--shuffle", 0, "--pack", 16, "--format", "parquet")
    run, export = (DatasetCard.load(f"{name}/README.md").text for name in ("a", "out"))
    for words in ("`--min-words 3`", f"Tokenizer: `{GPT2}`", "`where field=n min=2"):
        assert words in run and words in export
    assert "21 read, and 18 written" in run and "to_hf()" in run and "`--shuffle 0`" in export
    assert f"| `val` | {len(tokcore.open_dataset('out', 'val'))} |" in export


def test_a_reason_that_a_users_code_gave_is_not_shown(cli):
    body = "return block.keep([False, True], block.texts[0].as_py())"
    write("rule.py", f"from tokcore import Block\n\ndef by_word(block: Block):\n    {body}\n")
    make(cli, "out", ["secret", "kept"], "--step", "rule.py:by_word")
    card = Path("out/README.md").read_text()
    assert "secret" in Path("out/manifest.json").read_text() and "secret" not in card and "Dropped: 1." in card


def test_a_users_strings_stay_text(cli):
    odd = 'a: "b" #\n---\n`<img src=x>`|[c](d)\u2028\x85\x7f🙂'
    how = ("--tokenizer", "none", "--format", "jsonl", "--keep-field", odd, "--keep-field", "`<b>|*x*")
    make_of_records(cli, "out", [{"text": "a", odd: [{"no": 1}], "`<b>|*x*": 2}], *how)
    card = DatasetCard.load("out/README.md")
    features = {each.pop("name"): each for each in card.data["dataset_info"]["features"]}
    assert features[odd] == {"list": {"struct": [{"name": "no", "dtype": "int64"}]}} and "`<b>|*x*" in features
    inline = [child for token in MarkdownIt().enable("table").parse(card.text) for child in token.children or ()]
    assert {each.type for each in inline} == {"text", "code_inline"}
    assert {each.type for each in inline if "<b>" in each.content} == {"code_inline"}


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_users_own_readme_is_left_alone(cli, is_edited):
    make(cli, "out", sentences(3), "--format", "parquet")
    own = write("out/README.md", (Path("out/README.md").read_text() if is_edited else "") + "Mine.").read_bytes()
    make(cli, "out", sentences(5), "--format", "parquet")
    make(cli, "out", sentences(6), "--overwrite")
    assert Path("out/README.md").read_bytes() == own and tokcore.verify("out")


def test_the_card_is_the_same_wherever_the_input_lies_and_follows_the_dataset(cli):
    for home in ("a", "b"):
        cli("run", "--input", write_lines(f"{home}/in.txt", sentences(5)), "--output", f"{home}/out")
    assert files_in("a/out", "README.md") == files_in("b/out", "README.md") != {}
    cli("run", "--input", write_lines("b/in.txt", sentences(7)), "--output", "b/out")
    assert "7 read" in Path("b/out/README.md").read_text()


def test_a_rollback_and_a_checkout_have_their_versions_card(cli):
    first = Path(make(cli, "out", sentences(5), "--format", "parquet"), "README.md").read_text()
    second = Path(make(cli, "out", sentences(7), "--format", "parquet"), "README.md").read_text()
    cli("versions", "checkout", "out@1", "--output", "old")
    assert Path("old/README.md").read_text() == first != second
    cli("versions", "rollback", "out", 1)
    assert Path("out/README.md").read_text() == first and Path("out/.huggingface.yaml").read_text() in first
    Path("out/README.md").unlink()  # As a user does to have an edited card renewed.
    assert Path(make(cli, "out", sentences(7), "--format", "parquet"), "README.md").read_text() == second


def test_to_hf_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UsageError, match="pip install datasets"):
        tokcore.open_dataset(ROOT / "tests/released/format-1/bin").to_hf()
