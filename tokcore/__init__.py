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
    from tokcore.tools.fate import TokenizerDataset
    from tokcore.tools.verify import VerifyResult, verify

__version__ = "0.1.0"
__all__ = [
    "Block",
    "Collator",
    "Dataset",
    "Encoder",
    "TokcoreError",
    "TokenizerDataset",
    "VerifyResult",
    "load_tokenizer",
    "open_dataset",
    "verify",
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
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokcore' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
