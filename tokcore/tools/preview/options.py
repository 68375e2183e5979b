"""The options of `tokcore preview`. They are those of `run`, so that one job file serves both."""

from typing import Annotated

import msgspec

from tokcore.core.options import Name, Paths, option, pick
from tokcore.encoders.options import EncodeOptions
from tokcore.run.options import RunRequest, TokenizeOptions


class Tokenizers(TokenizeOptions, frozen=True, kw_only=True):
    """Tokenizing"""

    tokenizer: Annotated[
        Paths, option("as for run; give several to compare them. The default is bytes", "NAME|PATH", path="if-found")
    ] = ()  # type: ignore[assignment]

    def each(self) -> list[EncodeOptions]:
        shared = msgspec.structs.asdict(self)
        names = dict.fromkeys(self.tokenizer or [EncodeOptions().tokenizer])
        return [pick(EncodeOptions, shared | {"tokenizer": name}) for name in names]


class PreviewRequest(RunRequest, frozen=True, kw_only=True):
    """Input and output (nothing is written, so the options about the output have no effect)"""

    output: Annotated[
        Name | None, option("not needed; as in a run, it is never read as input", "DIR", path="always")
    ] = None  # type: ignore[assignment]
    tokenizing: Tokenizers
    sample_bytes: Annotated[int, msgspec.Meta(ge=1024), option("how much text to sample", "N")] = 16 << 20
