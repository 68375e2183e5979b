"""Tokenizers, and the datasets that tokcore's pipelines write. Nothing in this package imports Beam."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokcore.core.errors import TokcoreError

if TYPE_CHECKING:
    from tokcore.core.blocks import Block
    from tokcore.dataset.batches import Collator
    from tokcore.dataset.reader import Dataset, open_dataset
    from tokcore.encoders.encoder import Encoder
    from tokcore.encoders.loader import load_tokenizer
    from tokcore.tools.diff import diff_versions
    from tokcore.tools.fate import TokenizerDataset
    from tokcore.tools.overview import inspect
    from tokcore.tools.search import find
    from tokcore.tools.trails import why
    from tokcore.tools.verify import VerifyResult, verify
    from tokcore.tools.versions import checkout, gc_versions, list_versions, rollback, tag_version, untag_version

__version__ = "0.1.0"
__all__ = [
    "Block",
    "Collator",
    "Dataset",
    "Encoder",
    "TokcoreError",
    "TokenizerDataset",
    "VerifyResult",
    "checkout",
    "diff_versions",
    "find",
    "gc_versions",
    "inspect",
    "list_versions",
    "load_tokenizer",
    "open_dataset",
    "rollback",
    "tag_version",
    "untag_version",
    "verify",
    "why",
]

# Imported on first use, so that `tokcore --help` does not wait for Arrow.
_HOMES = {
    "Block": "tokcore.core.blocks",
    "verify": "tokcore.tools.verify",
    "VerifyResult": "tokcore.tools.verify",
    "Collator": "tokcore.dataset.batches",
    "Dataset": "tokcore.dataset.reader",
    "open_dataset": "tokcore.dataset.reader",
    "Encoder": "tokcore.encoders.encoder",
    "load_tokenizer": "tokcore.encoders.loader",
    "TokenizerDataset": "tokcore.tools.fate",
    "checkout": "tokcore.tools.versions",
    "gc_versions": "tokcore.tools.versions",
    "list_versions": "tokcore.tools.versions",
    "rollback": "tokcore.tools.versions",
    "tag_version": "tokcore.tools.versions",
    "untag_version": "tokcore.tools.versions",
    "inspect": "tokcore.tools.overview",
    "find": "tokcore.tools.search",
    "why": "tokcore.tools.trails",
    "diff_versions": "tokcore.tools.diff",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokcore' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
