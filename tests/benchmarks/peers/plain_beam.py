"""Beam's own transforms, an element a line, on the same engine and runner. Usage: TOKENIZER FOLDER OUT"""

import sys

import apache_beam as beam
import fastokens
import pyarrow as pa
from apache_beam.options.pipeline_options import PipelineOptions


class Encode(beam.DoFn):
    def __init__(self, model):
        self.model = model

    def setup(self):
        self.tokenizer = fastokens.Tokenizer.from_file(f"{self.model}/tokenizer.json")

    def process(self, line):
        yield {"input_ids": self.tokenizer.encode(line, split_special_tokens=True).ids}


if __name__ == "__main__":
    model, folder, out = sys.argv[1:]
    # One worker: a second thread only makes this slower, and Beam's other modes listen on every interface.
    with beam.Pipeline("FnApiRunner", PipelineOptions([])) as pipeline:
        _ = (
            pipeline
            | beam.io.ReadFromText(f"{folder}/*")
            | beam.Filter(lambda line: 0 < len(line.split()) <= 8)
            | beam.ParDo(Encode(model))
            | beam.io.WriteToParquet(
                f"{out}/part", pa.schema([("input_ids", pa.list_(pa.int32()))]), file_name_suffix=".parquet"
            )
        )
