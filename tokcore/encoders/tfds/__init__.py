"""The text encoders of TensorFlow Datasets (`tfds.deprecated.text`), with no TensorFlow."""

from tokcore.encoders.tfds.base import TextEncoder
from tokcore.encoders.tfds.byte import ByteTextEncoder
from tokcore.encoders.tfds.config import TextEncoderConfig
from tokcore.encoders.tfds.subword import SubwordTextEncoder
from tokcore.encoders.tfds.token import TokenTextEncoder
from tokcore.encoders.tfds.tokenizer import Tokenizer

__all__ = [
    "ByteTextEncoder",
    "SubwordTextEncoder",
    "TextEncoder",
    "TextEncoderConfig",
    "TokenTextEncoder",
    "Tokenizer",
]
