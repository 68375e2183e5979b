"""The options that say how text becomes ids."""

from typing import Annotated

from msgspec.structs import force_setattr

from tokcore.core.errors import UsageError
from tokcore.core.options import Name, Options, Positive, option

NO_TOKENIZER = "none"  # As --tokenizer, it makes a dataset of text.


class EncodeOptions(Options, frozen=True, kw_only=True):
    """Tokenizing"""

    tokenizer: Annotated[
        Name, option("bytes, elmo, a Hugging Face name[@revision], or a file or folder", "NAME|PATH", path="if-found")
    ] = "bytes"
    eos: Annotated[bool, option("end each record in exactly one EOS token")] = False
    eos_token: Annotated[Name | None, option("the EOS token, in place of the model's own; implies --eos", "T")] = None
    no_special_tokens: Annotated[bool, option("leave out the markers that the tokenizer adds, such as [CLS]")] = False
    parse_special_tokens: Annotated[bool, option("encode text that spells a special token as that token")] = False
    add_prefix_space: Annotated[bool, option("byte-level BPE: treat the first word as if a space came before it")] = (
        False
    )
    max_length: Annotated[
        Positive | None, option("truncate records on the right to N tokens, markers included", "N")
    ] = None
    pad: Annotated[bool, option("pad records on the right to --max-length")] = False
    pad_token: Annotated[Name | None, option("the token to pad with, in place of the model's own", "T")] = None
    rank_pattern: Annotated[
        Name | None, option("a tiktoken file's split pattern: a name such as o200k, or a regular expression", "PATTERN")
    ] = None
    rank_special_tokens: Annotated[
        tuple[Name, ...], option("special tokens for a tiktoken file, which take the ids after its last", "T")
    ] = ()

    def __post_init__(self) -> None:
        if self.eos_token:
            force_setattr(self, "eos", True)
        if self.pad and not self.max_length:
            raise UsageError("--pad needs --max-length, the length to pad to.")
