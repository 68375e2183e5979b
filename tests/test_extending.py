"""A step that adds fields, a token sequence, two formats and a selector, each added here as a contributor would."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import tokcore
from tests.datasets import plain
from tests.support import manifest_of, texts_in, write, write_jsonl
from tokcore import shards, steps
from tokcore.core.columns import FURTHER_TEXTS, LENGTH, FurtherText, TokenColumn, TokenSequence
from tokcore.core.counts import Reject
from tokcore.core.options import Options
from tokcore.export import selectors
from tokcore.export.documents import read_piece
from tokcore.export.selectors.selector import Selector
from tokcore.shards.format import DatasetIndex, ShardFormat
from tokcore.shards.stream import StreamReader, StreamWriter
from tokcore.sources import formats
from tokcore.sources.batch import Batch
from tokcore.sources.fields import Row
from tokcore.sources.format import InputFormat
from tokcore.sources.lines import split_lines
from tokcore.sources.options import ReadOptions
from tokcore.steps.step import BuiltInStep

TEXTS = ["a", "a bb", "a bb ccc", "dddd eeeee ff g"]
SCORED = [{"score": len(text) / 2, "shape": {"words": text.split()}} for text in TEXTS]
IN_BOTH_FORMATS = pytest.mark.parametrize(("format", "other"), [("bin", "parquet"), ("parquet", "bin")])


def ids_of(text):
    return [byte + 1 for byte in text.encode()]


def records_in(dataset, *names):
    return [{name: each[name] for name in names} for each in plain(tokcore.open_dataset(dataset))]


def same_records(some, others):
    return sorted(map(json.dumps, some)) == sorted(map(json.dumps, others))


class NoOptions(Options, frozen=True, kw_only=True):
    pass


class Score(BuiltInStep[NoOptions]):
    name = "score"
    options_type = NoOptions
    adds = {"score": "float", "shape": '{"words":["string"]}'}  # noqa: RUF012
    per_character = 0.5

    def set_up(self, files):
        return self.scored

    def scored(self, block):
        block = block.with_field("score", pc.multiply(pc.utf8_length(block.texts), self.per_character))
        return block.with_field("shape", [{"words": text.split()} for text in block.texts.to_pylist()])


@pytest.fixture
def score(cli, monkeypatch):
    """Runs a job whose first step is `Score`. The input has a field of that name too."""
    monkeypatch.setitem(steps.BUILT_IN, "score", f"{__name__}:Score")
    write_jsonl("in.jsonl", [{"text": text, "score": -1, "id": number} for number, text in enumerate(TEXTS)])
    return lambda *more, **how: cli("run", "--input", "in.jsonl", "--output", "out", "--step", "score", *more, **how)


@IN_BOTH_FORMATS
def test_added_fields_are_stored_exported_and_verified(cli, score, monkeypatch, format, other):
    score("--format", format, "--keep-field", "id")
    cli("export", "out", "--output", "shuffled", "--shuffle", 1, "--format", other)
    assert records_in("out", "score", "shape") == SCORED
    assert same_records(records_in("shuffled", "score", "shape"), SCORED)
    for dataset in ("out", "shuffled"):
        types = [(each["name"], each["type"]) for each in manifest_of(dataset)["schema"]["fields"]]
        assert types == [("id", "int"), *Score.adds.items()]
    table = pq.read_table(f"{'out' if format == 'parquet' else 'shuffled'}/train")
    assert same_records(table.select(["score", "shape"]).to_pylist(), SCORED)
    assert tokcore.verify("out", sample=4).sampled == 4
    monkeypatch.setattr(Score, "per_character", 1.0)
    assert len(tokcore.verify("out", sample=4).faults) == 4


@pytest.mark.parametrize(
    ("step", "kept"),
    [
        ("where field=score min=2 max=4", TEXTS[1:3]),
        ("where field=shape.words equals=ccc,g", TEXTS[2:]),
        ("where field=shape.words.-1 not_equals=bb", [TEXTS[0], *TEXTS[2:]]),
        ("own.py:by_record fields=score,shape", TEXTS[2:]),
        ("own.py:by_block fields=score", TEXTS[:2]),
    ],
)
def test_later_steps_get_added_fields_with_their_types(score, step, kept):
    write(
        "own.py",
        "import pyarrow.compute as pc, tokcore\n"
        "def by_record(text, score, shape): return score > 3.5 and shape['words'] == text.split()\n"
        "def by_block(block: tokcore.Block, score): return block.keep(pc.less(score, 3))\n",
    )
    score("--step", step)
    assert texts_in("out") == kept


def test_only_later_steps_get_an_added_field_in_place_of_the_inputs(cli, score):
    conditions = ("--step", "where field=score max=0", "--step", "score", "--step", "where field=score min=4")
    cli("run", "--input", "in.jsonl", "--output", "out", *conditions)
    assert texts_in("out") == TEXTS[2:]
    early = cli("run", "--input", "in.jsonl", "--output", "b", "--step=where field=shape min=0", "--step=score", code=2)
    assert "The step score adds it, but only for the steps after it" in early.err


@pytest.mark.parametrize(
    ("adds", "options", "message"),
    [
        (Score.adds, ("--keep-field", "score"), "clashes with the field of --keep-field score. Leave one of them out"),
        (Score.adds, ("--step", "score"), "clashes with the field that the earlier step score adds"),
        (Score.adds, ("--step", "where field=shape.size min=1"), "needs 'shape.size', but 'shape' is"),
        ({"label": "int"}, ("--label-field", "id"), "clashes with the label of --label-field"),
        ({"input_ids": "int"}, (), "clashes with a column that tokcore writes"),
        ({"labels": "int"}, ("--target-field", "text"), "clashes with a column that tokcore writes"),
        ({"score": "float"}, (), "added the field 'shape' without declaring it"),
        (Score.adds | {"more": "int"}, (), "did not add its field 'more'"),
        (Score.adds | {"score": "int"}, (), "gave float for the field 'score', whose type is int"),
    ],
)
def test_a_field_that_does_not_fit_is_refused(score, monkeypatch, adds, options, message):
    monkeypatch.setattr(Score, "adds", adds)
    result = score(*options, code=None)
    assert result.code and message in result.err
    assert not Path("out/manifest.json").exists()


@pytest.fixture
def reversed_text(cli, monkeypatch):
    """Runs a job with the further sequence `reversed_ids`, which is made of each text backwards."""
    sequence = TokenSequence("reversed_ids", (TokenColumn("reversed_attention_mask", "attention"),))
    monkeypatch.setattr(ReadOptions, "reversed_field", "worse", raising=False)  # In place of its option.
    FURTHER_TEXTS.append(FurtherText("reversed", sequence, if_blank="nothing_reversed"))
    records = [{"text": text, "worse": text[::-1] + "!"} for text in TEXTS]
    write_jsonl("in.jsonl", [*records, {"text": "dropped", "worse": " "}])
    yield lambda *more: cli("run", "--input", "in.jsonl", "--output", "out", "--json", *more).json["counts"]
    FURTHER_TEXTS.pop()


@IN_BOTH_FORMATS
def test_a_further_sequence_is_written_padded_exported_and_verified(cli, reversed_text, format, other):
    counts = reversed_text("--format", format, "--max-length", 6, "--pad")
    assert (counts["dropped"], counts["truncated"]) == ({"nothing_reversed": 1}, 2)
    bare = [{"input_ids": ids_of(text)[:6], "reversed_ids": ids_of(text[::-1] + "!")[:6]} for text in TEXTS]
    padded = [
        {
            name: (values + [0] * 6)[:6]
            for ids, mask in (("input_ids", "attention_mask"), ("reversed_ids", "reversed_attention_mask"))
            for name, values in ((ids, each[ids]), (mask, [1] * len(each[ids])))
        }
        for each in bare
    ]
    assert plain(tokcore.open_dataset("out")) == padded
    (batch,) = tokcore.open_dataset("out").batches(4)
    assert batch["reversed_ids"].tolist() == [each["reversed_ids"] for each in padded]
    cli("export", "out", "--output", "shuffled", "--shuffle", 1, "--format", other)
    cli("export", "shuffled", "--output", "bare", "--no-pad")
    assert same_records(plain(tokcore.open_dataset("shuffled")), padded)
    assert same_records(plain(tokcore.open_dataset("bare")), bare)
    assert tokcore.verify("out", sample=4) and tokcore.verify("shuffled") and tokcore.verify("bare")
    assert cli("inspect", "out", "--record", 1, "--json").json["record"]["reversed"] == "bb a!"


def test_a_further_sequence_is_stacked_compared_and_never_joined(cli, reversed_text):
    write_jsonl("in.jsonl", [{"text": "a", "worse": worse} for worse in ("b", "cc", "b")])
    reversed_text()
    batch = plain(tokcore.open_dataset("out").__getitems__([0, 1]))
    assert [each["reversed_ids"] for each in batch] == [[*ids_of("b"), 0], ids_of("cc")]
    assert [each["reversed_attention_mask"] for each in batch] == [[1, 0], [1, 1]]
    cli("export", "out", "--output", "distinct", "--dedup")
    assert records_in("distinct", "reversed_ids") == [{"reversed_ids": ids_of(each)} for each in ("b", "cc")]
    assert "without --reversed-field" in cli("export", "out", "--output", "packed", "--pack", 8, code=2).err


class WideWriter(StreamWriter):
    """A stream of int32 ids, with a text file of the documents' lengths beside it."""

    suffixes = (".i32", ".lengths.txt")
    only_dtype = "int32"

    def add(self, records):
        super().add(records)
        lengths = pc.list_value_length(records["input_ids"]).cast(pa.string()).to_pylist()
        self.draft(".lengths.txt").write("".join(f"{each}\n" for each in lengths).encode())


WIDE = ShardFormat(
    WideWriter,
    StreamReader,
    lambda written: [("index", written.index_path)],
    is_stream=True,
    dataset_index=DatasetIndex(".list", lambda shards: (f"{each.path}\n".encode() for each in shards)),
)


def test_a_format_owns_its_files_and_its_index(cli, monkeypatch):
    monkeypatch.setitem(shards.FORMATS, "wide", f"{__name__}:WIDE")

    def export(texts):
        cli("run", "--input", write_jsonl("in.jsonl", texts), "--output", "a", "--dtype", "uint16", "--overwrite")
        said = cli("export", "a", "--output", "out", "--format", "wide", "--no-eos", "--shard-tokens", 10).out
        (index,) = Path("out").glob("*.list")
        paths = [Path("out", line) for line in index.read_text().split()]
        assert index.name in said and len(paths) > 1 and paths == sorted(Path("out/train").glob("*.i32"))
        assert np.concatenate([np.fromfile(each, "<i4") for each in paths]).tolist() == ids_of("".join(texts))
        lengths = [int(line) for each in paths for line in each.with_suffix(".lengths.txt").read_text().split()]
        assert lengths == list(map(len, texts)) and texts_in("out") == texts
        assert tokcore.verify("out")
        return paths

    first = export(TEXTS)[0]
    own_copy = write(first.with_suffix(".npy"), "a user's conversion")
    beside = export([text.upper() for text in TEXTS])[0].with_suffix(".lengths.txt")
    assert own_copy.exists() and not first.exists() and not first.with_suffix(".lengths.txt").exists()
    beside.unlink()
    assert tokcore.verify("out").faults == [f"{beside.relative_to('out')}: it is missing"]


@pytest.mark.parametrize("is_paged", [False, True])
def test_a_run_writes_its_formats_index_too(cli, monkeypatch, is_paged):
    monkeypatch.setattr(
        "tokcore.shards.parquet.FORMAT", shards.shard_format("parquet")._replace(dataset_index=WIDE.dataset_index)
    )
    if is_paged:
        monkeypatch.setattr("tokcore.run.assembly.is_too_long", lambda shards: shards > 0)
    cli("run", "--input", write_jsonl("in.jsonl", TEXTS), "--output", "out", "--format", "parquet")
    (index,) = Path("out").glob("*.list")
    assert [Path("out", line) for line in index.read_text().split()] == list(Path("out/train").iterdir())
    assert manifest_of("out")["format_version"] == 1 + is_paged and tokcore.verify("out")


def read_pairs(file):
    """Lines of key=value|key=value."""
    for lines in split_lines(file.text(), file.max_bytes):
        if isinstance(lines, Reject):
            yield Batch(None, [lines], lines=1)
            continue
        rows = []
        for number, line in enumerate(lines.data.decode().split("\n")[:-1], lines.first):
            record = dict(pair.partition("=")[::2] for pair in line.split("|"))
            rows.append(Row(number, [record.get(field.name) for field in file.fields.all], line, cells=True))
        yield file.fields.of_rows(rows)._replace(lines=len(rows))


PAIRS = InputFormat(read_pairs, suffixes=("pairs",))


def test_an_input_format_is_known_by_its_suffix_and_gives_fields(cli, monkeypatch):
    monkeypatch.setitem(formats.FORMATS, "pairs", f"{__name__}:PAIRS")
    cli("run", "--input", write("in.pairs", "id=7|text=a bb\n"), "--keep-field", "id", "--output", "out")
    assert records_in("out", "input_ids", "id") == [{"input_ids": ids_of("a bb"), "id": "7"}]


def fits_a_row(plan, split, number):
    batches = read_piece(plan.piece(split, number), plan.shape, [])
    return np.concatenate([documents[LENGTH].to_numpy() <= plan.options.pack for documents in batches])


FITTING = Selector("over_a_row", is_wanted=lambda options: options.best_fit, copies=fits_a_row)


def test_a_selectors_drops_are_counted_under_its_reason(cli, monkeypatch):
    monkeypatch.setattr(selectors, "SELECTORS", [*selectors.SELECTORS, FITTING])
    cli("run", "--input", write_jsonl("in.jsonl", TEXTS), "--output", "a")
    result = cli("export", "a", "--pack", 8, "--pack-mode", "best-fit", "--no-eos", "--output", "out", "--json").json
    assert result["counts"]["dropped"] == {"over_a_row": 1} and result["counts"]["written"] == 3
