"""The public transforms in a user's own pipeline."""

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions

from tests.support import BERT, GPT2, ids_in, manifest_of, model, reference, sentences, texts_in, write_lines
from tokcore import TokcoreError
from tokcore_beam import FilterByWords, ReadBlocks, Tokenize, WriteShards


def pipeline(**options):
    return beam.Pipeline("FnApiRunner", PipelineOptions([], **options))


def test_strings_are_filtered_tokenized_written_and_counted(tmp_path):
    texts, own = [*sentences(200), " "], pipeline(direct_num_workers=2)
    _ = own | beam.Create(texts) | FilterByWords(min_words=4) | Tokenize(model(GPT2)) | WriteShards(tmp_path / "out")
    counters = {each.key.metric.name: each.committed for each in own.run().metrics().query()["counters"]}
    encode = reference(GPT2)
    expected = [encode(text).ids for text in texts if len(text.split()) >= 4]
    assert sorted(ids_in(tmp_path / "out")) == sorted(expected)
    dropped = {"empty": 1, "too_few_words": 200 - len(expected)}
    tallies = {"read": 201, "written": len(expected), "tokens": sum(map(len, expected))}
    assert counters == tallies | {f"dropped_{reason}": count for reason, count in dropped.items()}
    assert manifest_of(tmp_path / "out")["counts"]["dropped"] == dropped


def test_two_tokenizers_in_one_pipeline_with_their_files_staged(tmp_path):
    with pipeline(temp_location=str(tmp_path / "temp")) as own:
        texts = own | beam.Create(["Hello world"])
        for name in (GPT2, BERT):
            _ = (
                texts
                | name >> Tokenize(model(name))
                | f"write {name}" >> WriteShards(tmp_path / name, format="parquet")
            )
    assert (ids_in(tmp_path / GPT2), ids_in(tmp_path / BERT)) == ([[15496, 995]], [[101, 7592, 2088, 102]])
    assert len(list(tmp_path.glob("temp/**/tokenizer.json"))) == 2


def test_files_keep_their_order(tmp_path, small_units):
    texts = sentences(400)
    with pipeline(direct_num_workers=2) as own:
        _ = own | ReadBlocks(write_lines(tmp_path / "a.txt", texts)) | Tokenize("bytes") | WriteShards(tmp_path / "out")
    assert texts_in(tmp_path / "out") == texts
    with pytest.raises(TokcoreError, match="overwrite=True"):
        WriteShards(tmp_path / "out")


@pytest.mark.parametrize("lost", [lambda block: block.position.number == 1, lambda block: block.position.is_last])
def test_a_lost_block_fails_the_run(tmp_path, small_units, lost):
    with pytest.raises(Exception, match="did not reach its writer"), pipeline() as own:
        blocks = own | ReadBlocks(write_lines(tmp_path / "a.txt", sentences(90))) | beam.Filter(lambda b: not lost(b))
        _ = blocks | Tokenize("bytes") | WriteShards(tmp_path / "out")
    assert not (tmp_path / "out/manifest.json").exists()


@pytest.mark.parametrize(("elements", "message"), [([], "No record"), ([1], "take strings")])
def test_no_strings_is_an_error(tmp_path, elements, message):
    with pytest.raises(Exception, match=message), pipeline() as own:
        _ = own | beam.Create(elements) | Tokenize("bytes") | WriteShards(tmp_path / "out")


def test_a_dataset_that_appears_before_the_pipeline_runs_is_not_replaced(tmp_path):
    slower = pipeline()
    _ = slower | beam.Create(["late"]) | Tokenize("bytes") | WriteShards(tmp_path / "out")
    with pipeline() as faster:
        _ = faster | beam.Create(["early"]) | Tokenize("bytes") | WriteShards(tmp_path / "out")
    with pytest.raises(Exception, match="has changed since this job began"):
        slower.run()
    assert texts_in(tmp_path / "out") == ["early"]


def test_flattened_inputs_may_have_other_fields(cli):
    write_lines("a.jsonl", ['{"text": "one", "n": 1}'])
    write_lines("b.txt", ["two"])
    with pipeline() as own:
        both = own | "A" >> ReadBlocks("a.jsonl", keep_field=["n"]), own | "B" >> ReadBlocks("b.txt")
        _ = both | beam.Flatten() | Tokenize("bytes") | WriteShards("out")
    assert texts_in("out") == ["one", "two"]


def test_a_text_is_joined_with_the_input_beside_it_as_in_a_run(cli):
    write_lines("a.jsonl", ['{"instruction": "Translate.", "input": "Bonjour", "output": "Hello"}'])
    with pipeline() as own:
        blocks = own | ReadBlocks("a.jsonl", text_field="instruction", target_field="output")
        _ = blocks | Tokenize("bytes") | WriteShards("out")
    assert texts_in("out") == ["Translate.\n\nBonjour"]
    assert cli("verify", "out", "--sample", 1, "--json").json["status"] == "verified"
