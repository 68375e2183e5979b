"""The options of `tokcore run`."""

import math
import re
from fractions import Fraction
from typing import Annotated, Literal, Self

from msgspec.structs import force_setattr, replace

from tokcore.chat.options import TuningOptions
from tokcore.core.errors import UsageError
from tokcore.core.options import Count, Inputs, Name, Options, OutputFolder, flag, flatten, option, that_are_set
from tokcore.encoders.options import NO_TOKENIZER, EncodeOptions
from tokcore.shards import RUN_FORMATS, TOKEN_FORMATS, format_for
from tokcore.sources.options import ReadOptions
from tokcore.steps.options import StepOptions, WordLimits

MaxRejects = Annotated[
    str | int, option("how many unreadable records to skip, as a count or a share of those read", "N|P%")
]
DEFAULT_SHRINK = "10%"
MaxShrink = Annotated[
    str | None, option("refuse to publish a dataset that has lost more of its records than this; 10% by default", "P%")
]
WITHOUT_A_TOKENIZER = {"tokenizer", "as_chat", "json_messages"}  # The tokenizing and tuning options that need none.
# Reading options that only a tokenizer can follow, each with what to do without one.
_NEEDS_A_TOKENIZER = {
    "pair_field": "Keep the second text with --keep-field",
    "target_field": "Keep the target with --keep-field",
}


class WriteOptions(Options, frozen=True, kw_only=True):
    """Writing"""

    format: Annotated[str, option("bare ids with Megatron's index, or Parquet", among=TOKEN_FORMATS)] = "bin"
    dtype: Annotated[Literal["int32", "uint16"], option("the type of an id; one that does not fit fails the run")] = (
        "int32"
    )
    split: Annotated[
        str | dict[str, float] | None,
        option("hold out shares of the records, as in val=0.01,test=0.01; the rest is train", "NAME=SHARE,..."),
    ] = None
    split_by: Annotated[Name | None, option("keep the records that agree in this field in one split", "FIELD")] = None
    split_seed: Annotated[Count | None, option("draw other splits; 0 is the same as no seed", "N")] = None

    def __post_init__(self) -> None:
        force_setattr(self, "split", _parse_split(self.split) if self.split else None)
        force_setattr(self, "split_seed", self.split_seed or None)
        for name in ("split_by", "split_seed"):
            if getattr(self, name) and not self.split:
                raise UsageError(f"{flag(name)} needs --split, as in --split val=0.01.")

    @property
    def shares(self) -> dict[str, float]:
        """The held-out splits, in the order of their names. `train` takes the rest."""
        return self.split if isinstance(self.split, dict) else {}


class RunWriteOptions(WriteOptions, frozen=True, kw_only=True):
    """Writing"""

    # `RunRequest` fills in the default, which depends on the tokenizer.
    format: Annotated[
        str | None,
        option("by default bin, or parquet for text; jsonl is only for text", among=RUN_FORMATS),
    ] = None  # type: ignore[assignment]


def _parse_split(split: str | dict[str, float]) -> dict[str, float]:
    cure = "Write it as val=0.01,test=0.01: shares above 0 that leave the rest to train."
    try:
        pairs = [part.split("=") for part in split.split(",")] if isinstance(split, str) else list(split.items())
        shares = {name.strip(): float(share) for name, share in pairs}
    except ValueError:
        raise UsageError(f"Cannot read --split {split}. {cure}") from None
    if len(shares) < len(pairs) or not all(re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", name, re.ASCII) for name in shares):
        raise UsageError(f"--split {split} needs distinct names of letters, digits, - and _. {cure}")
    train = shares.pop("train", None)
    rest = 1 - sum(shares.values())
    if not all(share > 0 for share in shares.values()) or rest < 1e-9 or not math.isclose(train or rest, rest):
        raise UsageError(f"The shares in --split {split} do not add up. {cure}")
    return dict(sorted(shares.items()))


class RejectLimit:
    """A parsed --max-rejects."""

    def __init__(self, limit: str | int) -> None:
        self.text = str(limit).strip()
        match = re.fullmatch(r"([0-9]+)|([0-9]*\.?[0-9]+)\s*%", self.text)
        if not match or (match[2] and float(match[2]) > 100):
            raise UsageError(f"--max-rejects cannot be {limit!r}: give a count such as 10, or a share such as 0.5%.")
        self._count = int(match[1]) if match[1] else None
        self._share = Fraction(match[2] or 0) / 100

    def exceeded(self, rejected: int, read: int) -> bool:
        return rejected > (self._share * read if self._count is None else self._count)

    def certainly_exceeded(self, rejected: int) -> bool:
        """Whether no number of good records could still save the run."""
        return self._share == 0 and rejected > (self._count or 0)


def shrink_share(limit: str | None) -> Fraction:
    """A parsed --max-shrink. A bare number is refused, since it could be a count, a share or a percentage."""
    match = re.fullmatch(r"([0-9]*\.?[0-9]+)\s*%", DEFAULT_SHRINK if limit is None else limit.strip())
    if not match or float(match[1]) > 100:
        raise UsageError(f"--max-shrink cannot be {limit!r}: give a share such as 10%.")
    return Fraction(match[1]) / 100


class TokenizeOptions(EncodeOptions, frozen=True, kw_only=True):
    """Tokenizing"""

    # There is no default, since any model would accept the ids of bytes and none would understand them.
    tokenizer: Annotated[
        Name,
        option(
            "the model's Hugging Face name[@revision], a file or folder, elmo, bytes, or none to write text",
            "NAME|PATH",
            path="if-found",
        ),
    ]
    # None acts as False, except that a job in which most records spell a special token is then refused.
    parse_special_tokens: Annotated[bool | None, option("encode text that spells a special token as that token")] = None  # type: ignore[assignment]


class RunRequest(Options, frozen=True, kw_only=True):
    """Input and output"""

    input: Inputs
    output: OutputFolder
    max_rejects: MaxRejects = 0
    overwrite: Annotated[bool, option("replace a dataset that was made with another tokenizer or other options")] = (
        False
    )
    rebuild: Annotated[bool, option("process every unit again, even those that seem unchanged")] = False
    max_shrink: MaxShrink = None
    dry_run: Annotated[bool, option("print the plan and write nothing")] = False
    reading: ReadOptions
    stepping: StepOptions
    filtering: WordLimits
    tokenizing: TokenizeOptions
    tuning: TuningOptions
    writing: RunWriteOptions

    def __post_init__(self) -> None:
        RejectLimit(self.max_rejects)
        shrink_share(self.max_shrink)
        if not self.tokenizes:
            self._refuse_options_for_tokens()
        force_setattr(self, "writing", replace(self.writing, format=format_for(self.writing.format, self.tokenizes)))

    @property
    def tokenizes(self) -> bool:
        return self.tokenizing.tokenizer != NO_TOKENIZER

    def with_reading(self, reading: ReadOptions) -> Self:
        """With what the input has settled. Only then is the kind of its records known, which tuning must fit."""
        self.tuning.require_fit(reading, self.tokenizing)
        return replace(self, reading=reading)

    def _refuse_options_for_tokens(self) -> None:
        given = that_are_set(flatten(self.tokenizing) | flatten(self.tuning)).keys() - WITHOUT_A_TOKENIZER
        if self.writing.dtype != WriteOptions().dtype:
            given.add("dtype")
        cures = dict.fromkeys(sorted(given, reverse=True), "Give it to the run that tokenizes the text")
        cures |= {name: cure for name, cure in _NEEDS_A_TOKENIZER.items() if getattr(self.reading, name)}
        for name, cure in cures.items():
            raise UsageError(f"{flag(name)} needs a tokenizer, and --tokenizer none writes text. {cure}.")
