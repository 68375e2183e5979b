"""tokcore's Beam transforms, for pipelines of your own.

with beam.Pipeline(runner="FnApiRunner") as pipeline:
    (
        pipeline
        | beam.Create(["One short text.", "And another one."])
        | FilterByWords(min_words=3)
        | Tokenize("openai-community/gpt2", eos=True)
        | WriteShards("out")
    )
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokcore_beam.transforms.filtering import FilterByWords
    from tokcore_beam.transforms.reading import ReadBlocks
    from tokcore_beam.transforms.tokenizing import Tokenize
    from tokcore_beam.transforms.writing import WriteShards

__all__ = ["FilterByWords", "ReadBlocks", "Tokenize", "WriteShards"]

# Imported on first use: the command line lives in this package, and often has no need of Beam.
_HOMES = {"FilterByWords": "filtering", "ReadBlocks": "reading", "Tokenize": "tokenizing", "WriteShards": "writing"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokcore_beam' has no attribute {name!r}")
    return getattr(import_module(f"tokcore_beam.transforms.{_HOMES[name]}"), name)
