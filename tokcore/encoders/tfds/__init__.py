"""The text encoders of TensorFlow Datasets (`tfds.deprecated.text`), with no TensorFlow."""

from tokcore.encoders.tfds.encoders import (
    ByteTextEncoder,
    SubwordTextEncoder,
    TextEncoder,
    TextEncoderConfig,
    Tokenizer,
    TokenTextEncoder,
)

__all__ = [
    "ByteTextEncoder",
    "SubwordTextEncoder",
    "TextEncoder",
    "TextEncoderConfig",
    "TokenTextEncoder",
    "Tokenizer",
]
