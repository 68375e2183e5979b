"""The input formats. Each is a module or package with an `InputFormat`, and a line in the table here."""

# By name, so that `--help` need not import Arrow. A file with an unknown suffix is offered to each in this order.
FORMATS = {
    "text": "tokcore.sources.formats.text:FORMAT",
    "jsonl": "tokcore.sources.formats.json:FORMAT",
    "csv": "tokcore.sources.formats.csv:CSV",
    "tsv": "tokcore.sources.formats.csv:TSV",
    "parquet": "tokcore.sources.formats.parquet:FORMAT",
    "arrow": "tokcore.sources.formats.arrow:FORMAT",
    "warc": "tokcore.sources.formats.warc:FORMAT",
    "wet": "tokcore.sources.formats.warc:FORMAT",
}
