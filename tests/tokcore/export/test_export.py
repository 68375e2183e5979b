"""What an export holds."""

import struct
from collections import Counter
from pathlib import Path

import duckdb
import numpy as np
import pytest

import tokcore
from tests.exporting import best_fit_decreasing, make, make_of_records, packed_texts, shrink, texts_of_lengths
from tests.support import BERT, GPT2, ROOT, ids_in, manifest_of, model, reference, sentences, texts_in, write_jsonl

MIXED = texts_of_lengths(np.random.default_rng(0).lognormal(3, 0.9, 500).astype(int) + 1)


@pytest.fixture(autouse=True)
def small(monkeypatch, small_units):
    shrink(monkeypatch)


@pytest.fixture
def export(cli):
    """Exports, and has tokcore verify check the result."""

    def call(*arguments, output="out"):
        result = cli("export", *arguments, "--output", output, "--json").json
        cli("verify", output)
        return result

    return call


@pytest.mark.slow
def test_datasets_are_joined_in_order_with_their_splits_and_origins(cli, export):
    make(cli, "a", sentences(300), "--split", "val=0.2")
    make(cli, "b", sentences(200, 1), "--format", "parquet", "--dtype", "uint16")
    assert export("a", "b")["counts"]["written"] == 500
    assert texts_in("out") == texts_in("a") + sentences(200, 1)
    assert texts_in("out", "val") == texts_in("a", "val")
    record = cli("inspect", "out", "--record", len(texts_in("a")) + 199, "--json").json["record"]
    assert (Path(record["source"]).name, record["line"]) == ("b.txt", 200)


def test_dedup_keeps_the_first_across_shards_and_datasets(cli, export):
    first = sentences(400) + ["again"] * 900 + sentences(400)[::-3]
    second = sentences(100, 1) + sentences(50) + ["again.", "agai"]
    counts = export(make(cli, "a", first), make(cli, "b", second, "--dtype", "uint16"), "--dedup")["counts"]
    unique = list(dict.fromkeys(first + second))
    assert texts_in("out") == unique
    assert (counts["read"], counts["written"]) == (len(first + second), len(unique))
    assert counts["dropped"] == {"duplicate": len(first + second) - len(unique)}


def test_dedup_compares_whole_digests(cli, export, monkeypatch):
    import hashlib
    from types import SimpleNamespace

    def alike_at_first(data):
        return SimpleNamespace(digest=lambda: bytes(16) + hashlib.sha256(data).digest()[16:])

    monkeypatch.setattr("tokcore.export.selectors.dedup.hashlib", SimpleNamespace(sha256=alike_at_first))
    export(make(cli, "a", sentences(300) * 2), "--dedup")
    assert texts_in("out") == sentences(300)


@pytest.mark.slow
def test_a_shuffle_mixes_the_whole_split_and_follows_only_from_the_seed(cli, export, monkeypatch):
    texts = sentences(1500)
    make(cli, "a", texts)
    export("a", "--shuffle", 0, "--workers", 1)
    export("a", "--shuffle", 0, "--workers", 3, output="same")
    export("a", "--shuffle", 1, output="other")
    shrink(monkeypatch, most_pieces=1)
    export("a", "--shuffle", 0, "--shard-tokens", 5000, output="recut")
    shuffled = texts_in("out")
    assert sorted(shuffled) == sorted(texts)
    assert manifest_of("same") == manifest_of("out")
    assert texts_in("recut") == shuffled != texts_in("other")
    places = np.array([int(text.split()[0][2:]) for text in shuffled])
    table = np.histogram2d(np.arange(1500), places, 5)[0]
    assert ((table - 60) ** 2 / 60).sum() < 39.3  # Chi-squared, 16 degrees, p = 0.001.
    assert 700 < (np.diff(places) > 0).sum() < 800


@pytest.mark.slow
@pytest.mark.parametrize("format", ["bin", "parquet"])
@pytest.mark.parametrize("order", [(), ("--shuffle", 5)])
def test_concat_joins_and_cuts(cli, export, format, order):
    export(make(cli, "a", MIXED), *order, output="plain")
    result = export("a", *order, "--pack", 32, "--no-eos", "--format", format, "--shard-tokens", 1000)
    expected, room = [], 0
    for text in texts_in("plain"):
        while text:
            if not room:
                expected.append([])
                room = 32
            expected[-1].append(text[:room])
            text, room = text[room:], room - len(text[:room])
    assert packed_texts("out") == expected
    assert {len(ids) for ids in ids_in("out")} == {32}
    assert (result["rows"], result["counts"]["written"], result["counts"]["padding"]) == (len(expected), 500, room)
    sizes = [shard["records"] for shard in manifest_of("out")["shards"]]
    assert max(sizes) - min(sizes) <= 1 < max(sizes) <= 1000 // 32


@pytest.mark.slow
@pytest.mark.parametrize("order", [(), ("--shuffle", 5)])
@pytest.mark.parametrize("texts", [MIXED, texts_of_lengths([38] * 200 + [26] * 200)], ids=["mixed", "sorted"])
def test_best_fit_packs_the_whole_split_at_once(cli, export, texts, order):
    packing = ("--pack", 64, "--pack-mode", "best-fit", "--no-eos")
    result = export(make(cli, "a", texts), *order, *packing, "--shard-tokens", 3000)
    items = [text[start : start + 64] for text in texts for start in range(0, len(text), 64)]
    rows, rooms = packed_texts("out"), best_fit_decreasing(map(len, items), 64)
    assert Counter(item for row in rows for item in row) == Counter(items)
    assert (len(rows), result["rows"], result["counts"]["padding"]) == (len(rooms), len(rooms), sum(rooms))
    for row in tokcore.open_dataset("out"):
        filled = row["seq_lengths"].sum()
        assert row["attention_mask"].tolist() == [1] * filled + [0] * (64 - filled)
        assert row["input_ids"][filled:].tolist() == [0] * (64 - filled)


def test_shuffled_best_fit_rows_do_not_keep_neighbours_together(cli, export):
    texts = [f"{number:04d}" for number in range(1000)]
    export(make(cli, "a", texts), "--shuffle", 1, "--pack", 8, "--pack-mode", "best-fit", "--no-eos")
    pairs = np.array(packed_texts("out")).astype(int)
    assert abs(np.corrcoef([*pairs.T, np.arange(500)])[np.triu_indices(3, 1)]).max() < 0.15
    record = cli("inspect", "out", "--record", 7, "--json").json["record"]
    assert [each["line"] for each in record["origins"]] == (pairs[7] + 1).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "pad"), [(BERT, (), 0), (GPT2, (), 50256), (GPT2, ("--pad-token", "#"), 2)]
)
def test_the_token_that_pads(cli, export, name, options, pad):
    export(make(cli, "a", ["one two"], "--tokenizer", model(name)), "--pack", 6, *options)
    ids = list(reference(name)("one two").ids) + ([50256] if name == GPT2 else [])
    assert ids_in("out") == [ids + [pad] * (6 - len(ids))]


@pytest.mark.slow
@pytest.mark.parametrize("order", [(), ("--shuffle", 2)])
def test_shards_are_even(cli, export, order):
    export(make(cli, "a", MIXED), "--shard-tokens", 2000, *order)
    total, sizes = sum(map(len, MIXED)), [shard["tokens"] for shard in manifest_of("out")["shards"]]
    assert len(sizes) == -(-total // 2000)
    assert all(abs(size - total / len(sizes)) <= max(map(len, MIXED)) for size in sizes)
    assert sorted(texts_in("out")) == sorted(MIXED)


@pytest.mark.slow
@pytest.mark.parametrize("order", [(), ("--shuffle", 2)])
def test_documents_with_no_tokens_stay_unless_documents_are_joined(cli, export, order):
    texts = ["\u200b", "one two", "\u200b", "\u200b"] * 40
    make(cli, "a", texts, "--tokenizer", model(BERT), "--no-special-tokens")
    export("a", "--shard-tokens", 10, *order)
    assert Counter(map(len, ids_in("out"))) == {0: 120, 2: 40}
    assert export("a", "--pack", 4, "--eos-token", "[SEP]", *order, output="packed")["counts"]["dropped"] == {
        "no_tokens": 120
    }


def test_nanogpt_files_are_bare_uint16(cli, export):
    export(make(cli, "a", sentences(300), "--split", "val=0.1", "--eos-token", "|"), "--format", "nanogpt")
    for split in ("train", "val"):
        assert np.memmap(f"out/{split}.bin", np.uint16, "r").tolist() == [i for ids in ids_in("a", split) for i in ids]
        assert ids_in("out", split) == ids_in("a", split)
    assert f"--dataset={Path('out').resolve()}" in cli("export", "a", "--output", "out", "--format", "nanogpt").out


@pytest.mark.parametrize("texts", [MIXED, texts_of_lengths([5, 9000, 5])], ids=["mixed", "one long"])
def test_llmc_shards_pass_its_loader_and_none_is_tiny(cli, export, texts):
    export(make(cli, "a", texts, "--eos-token", "|"), "--format", "llmc", "--shard-tokens", 4400)
    stream = b""
    for path in sorted(Path("out/train").glob("*.bin")):
        data = path.read_bytes()
        magic, version, count, *rest = struct.unpack_from("<256i", data)
        assert (magic, version, len(data), set(rest)) == (20240520, 1, 1024 + 2 * count, {0})
        assert 2200 < count < 4800
        stream += data[1024:]
    ids = np.frombuffer(stream, "<u2")
    assert bytes((ids - 1).tolist()).decode() == "".join(f"|{text}" for text in texts)
    assert "".join(texts_in("out")) == "".join(f"|{text}" for text in texts)
    assert "a.txt, line 1" in cli("inspect", "out").out


def test_duckdb_opens_packed_parquet(cli, export):
    result = export(make(cli, "a", MIXED), "--pack", 64, "--no-eos", "--format", "parquet", "--shard-tokens", 4000)
    table = duckdb.sql("from 'out/train/*.parquet'")
    assert table.columns == ["input_ids", "attention_mask", "seq_lengths"]
    [totals] = table.aggregate("count(*), sum(list_sum(seq_lengths)), max(len(input_ids))").fetchall()
    assert totals == (result["rows"], sum(map(len, MIXED)), 64)


def plain_records(dataset):
    return [
        {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in record.items()}
        for record in tokcore.open_dataset(dataset)
    ]


@pytest.mark.parametrize(("source", "format"), [("bin", "parquet"), ("parquet", "bin")])
def test_labels_pairs_masks_and_fields_stay_with_their_records(cli, export, source, format):
    rows = [{"text": f"one {n % 50}", "b": "two", "y": "ab"[n // 50 % 2], "id": n} for n in range(150)]
    fields = ("--pair-field", "b", "--label-field", "y", "--keep-field", "id", "--max-length", 9, "--pad")
    how = ("--tokenizer", model(BERT), "--format", source)
    cli("run", "--input", write_jsonl("a.jsonl", rows), "--output", "a", *fields, *how)
    counts = export("a", "--dedup", "--shuffle", 3, "--format", format, "--shard-tokens", 200)["counts"]
    expected = plain_records("a")[:100]
    assert sorted(plain_records("out"), key=lambda each: each["id"]) == expected
    assert counts["classes"] == {"a": 50, "b": 50}
    assert counts["padding"] == sum(each["attention_mask"].count(0) for each in expected)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "format"), [("bin", "parquet"), ("parquet", "bin"), ("bin", "nanogpt")])
def test_kept_lists_and_objects_come_through_whole(cli, export, source, format):
    def fields(n):
        turns = [{"role": "user", "content": "é" * turn} for turn in range(n % 4)]
        meta = {"n": n, "tags": ["x"] * (n % 3), "in": {"ok": n % 2 == 0}} if n % 7 else None
        return {"turns": turns, "meta": meta, "odd": [n] if n % 2 else {"n": n}, "n": n}

    rows = [{"text": f"{n}", **fields(n)} for n in range(150)]
    make_of_records(cli, "a", rows, "--keep-field", *fields(0), "--format", source, "--eos-token", "|")
    export("a", "--dedup", "--shuffle", 1, "--format", format)
    data = tokcore.open_dataset("out")
    in_batches = [dict(zip(b, each, strict=True)) for b in data.batches(7) for each in zip(*b.values(), strict=True)]
    for records in (data, data.shuffled(1), data.__getitems__(range(150)), in_batches):
        found = [{name: each[name] for name in fields(0)} for each in records]
        assert sorted(found, key=lambda each: each["n"]) == [fields(n) for n in range(150)]
    if format == "parquet":
        assert duckdb.sql("select turns[2].content, meta.tags from 'out/train/*.parquet' where n = 2").fetchall() == [
            ("é", ["x", "x"])
        ]


def test_objects_with_other_keys_in_each_source_get_all_of_them(cli, export):
    make_of_records(cli, "a", [{"text": "a", "turns": [{"role": "user", "score": 1}]}], "--keep-field", "turns")
    make_of_records(cli, "b", [{"text": "b", "turns": [{"score": 0.5, "name": "x"}]}], "--keep-field", "turns")
    assert export("a", "b", "--shuffle", 1)["left_out"] == []
    assert sorted((each["turns"] for each in tokcore.open_dataset("out")), key=lambda turns: turns[0]["score"]) == [
        [{"role": None, "score": 0.5, "name": "x"}],
        [{"role": "user", "score": 1.0, "name": None}],
    ]


def test_fields_that_cannot_be_carried_are_named(cli, export):
    make_of_records(cli, "a", [{"text": "x", "id": 1}], "--keep-field", "id")
    assert export("a", make(cli, "b", ["y"]))["left_out"] == ["id"]
    assert "left out   id" in cli("export", "a", "--output", "packed", "--pack", 4, "--no-eos").out
    export("a", "--format", "nanogpt", "--no-eos", output="nano")
    assert tokcore.open_dataset("nano")[0]["id"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("format", ["bin", "parquet"])
def test_elmo_rows_are_moved_whole(cli, export, format):
    make(cli, "a", sentences(60) * 2, "--tokenizer", "elmo")
    export("a", "--dedup", "--shuffle", 1, "--format", format, "--shard-tokens", 100)
    assert sorted(ids_in("out")) == sorted(ids_in("a")[:60])
    assert "ELMo" in cli("export", "a", "--output", "packed", "--pack", 8, code=2).err
    cli("inspect", "out", "--html", "page.html")
    assert "<code>river</code>" in Path("page.html").read_text()


def test_the_sample_job(cli):
    cli("run", ROOT / "configs/gpt2.toml", "--output", "a")
    shown = cli("export", ROOT / "configs/export/pretraining.toml", "a", "--output", "out").out
    assert "of 64 tokens (best-fit)" in shown
    assert "load_dataset('parquet', data_files={'train': 'out/train/*.parquet'})" in shown
