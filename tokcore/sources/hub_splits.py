"""The splits of a dataset from the Hugging Face Hub, which only the names of its files tell apart."""

import re
from collections.abc import Sequence

from tokcore.core.errors import InputError
from tokcore.storage import hub

_TRAIN, _HELD_OUT = "train|training", "test|testing|eval|evaluation|validation|valid|val|dev"
# On the Hub, a word anywhere in a path names a split. Elsewhere only the names that the Hub gives to shards count.
_ON_THE_HUB, _ELSEWHERE = r"(?<![a-z])({})(?![a-z])", r"(^|/)({})-\d{{5}}-of-\d{{5}}[^/]*$"


def refuse_mixed_splits(pattern: str, names: Sequence[str]) -> None:
    """`names` are the paths that one folder or glob gave, from the folder that they share."""
    form = _ON_THE_HUB if hub.split_url(pattern) else _ELSEWHERE
    is_train, is_held_out = (re.compile(form.format(words)).search for words in (_TRAIN, _HELD_OUT))
    held_out = next((name for name in names if is_held_out(name) and not is_train(name)), None)
    if held_out and (train := next(filter(is_train, names), None)):
        raise InputError(
            f"{pattern} would mix a dataset's splits, such as {train} and {held_out}. Narrow --input to one split; "
            "or, to read several, give --input a glob for each."
        )


def refuse_partial_splits(pattern: str, names: Sequence[str]) -> None:
    """The Hub's Parquet copy of a large dataset has only the beginning of each split."""
    parts = hub.split_url(pattern)
    is_copy = parts and parts[0].revision == "refs/convert/parquet" and "partial" not in parts[1]
    if is_copy and (name := next((each for each in names if re.search("(^|/)partial[-/]", each)), None)):
        raise InputError(
            f"{pattern} has only the beginning of the dataset: {name} is in a folder that the Hub calls partial. "
            "Read the dataset's own files; or, if the beginning will do, name that folder in --input."
        )
