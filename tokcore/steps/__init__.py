"""What a job does to records between reading and tokenizing. A built-in step is a module, and a line in this table."""

# By name, so that a job imports only the libraries of the steps that it uses.
BUILT_IN = {
    "words": "tokcore.steps.words:WordFilter",
    "where": "tokcore.steps.where:Where",
    "exclude": "tokcore.steps.exclude:Exclude",
    "blocklist": "tokcore.steps.blocklist:Blocklist",
    "language": "tokcore.steps.language:Language",
    "fasttext": "tokcore.steps.fasttext:FastText",
    "gopher_repetition": "tokcore.steps.gopher_repetition:GopherRepetition",
    "gopher_quality": "tokcore.steps.gopher_quality:GopherQuality",
    "c4": "tokcore.steps.c4:C4",
    "fineweb_quality": "tokcore.steps.fineweb_quality:FineWebQuality",
    "mask_pii": "tokcore.steps.mask_pii:MaskPii",
}
