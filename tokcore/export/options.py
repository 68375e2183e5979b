"""The options of an export."""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import force_setattr

from tokcore import storage
from tokcore.core.errors import UsageError
from tokcore.core.options import Name, Options, OutputFolder, Paths, Positive, flag, option
from tokcore.run.options import MaxShrink, shrink_share
from tokcore.shards import FORMATS, format_for, shard_format
from tokcore.steps.options import Condition, read_condition

if TYPE_CHECKING:
    from tokcore.shards.format import ShardFormat

# An option on the left needs the one on its right.
_NEEDS = {"near_dedup_threshold": "near_dedup", "weights_by": "weights"} | {
    f"decontaminate_{name}": "decontaminate" for name in ("field", "ngram", "common")
}
_TOP = re.compile(r"([^=]+)= *(\d+\.?\d*|\.\d+) *(%?)", re.ASCII)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_COUNT = re.compile(r"(\d+(?:[_,]\d{3})*(?:\.\d+)?(?:e\+?\d\d?)?) ?([kmbgt]?)", re.IGNORECASE | re.ASCII)


def read_token_count(given: str | float, name: str = "--tokens") -> int:
    """Takes a count as people write it: 2000000, 2,000,000, 2e6 or 2M."""
    match = _COUNT.fullmatch(str(given).strip())
    count = Fraction(re.sub("[_,]", "", match[1])) * _UNITS[match[2].lower()] if match else Fraction(0)
    if count.denominator != 1 or not 0 < count < 2**63:
        raise UsageError(f"{name} cannot be {given!r}: give a whole number, such as 2000000, 2e6 or 2M.")
    return int(count)


def read_weights(given: str | Sequence[float] | Mapping[Any, Any]) -> tuple[float, ...] | dict[str, float]:
    """Takes 70,30 for datasets, and en=80,de=20 for a field's values."""
    parts: list[Any] = given.split(",") if isinstance(given, str) else list(given)
    names: list[str] = []
    if isinstance(given, Mapping):
        names, parts = list(map(str, given)), list(given.values())
    elif "=" in str(given):
        names, parts = ([str(each).rpartition("=")[side].strip() for each in parts] for side in (0, 2))
    with contextlib.suppress(ValueError):
        weights = tuple(float(str(each).strip().removesuffix("%")) for each in parts)
        are_distinct = all(names) and len(set(names)) == len(names)
        if not weights or (all(0 <= each < math.inf for each in weights) and any(weights) and are_distinct):
            return dict(sorted(zip(names, weights, strict=True))) if names else weights
    raise UsageError(
        f"--weights cannot be {given!r}: give a number for each dataset, such as 70,20,10 or 0.7,0.2,0.1, or with "
        "--weights-by one for each value, such as en=80,de=20."
    )


def read_top(given: str | Mapping[str, Any]) -> tuple[str, Fraction]:
    """The field and the share, of quality=30% or quality=0.3."""
    text = given if isinstance(given, str) else ",".join(f"{name}={share}" for name, share in given.items())
    if match := _TOP.fullmatch(text.strip()):
        share = Fraction(match[2]) / (100 if match[3] else 1)
        if 0 < share < 1 or (share == 1 and match[3]):  # A bare 1 might mean 1%.
            return match[1].strip(), share
    raise UsageError(f"--top cannot be {given!r}: give one field and the share to keep, such as quality=30%.")


class ExportOptions(Options, frozen=True, kw_only=True):
    """Exporting"""

    where: Annotated[
        tuple[Condition, ...],
        option(
            "keep the documents that the step where would keep; repeat it for more",
            "'field=F min=0.5'",
            each=("where", read_condition),
        ),
    ] = ()
    top: Annotated[
        str | dict[str, Any] | None,
        option("keep this share of each dataset's documents, those with the highest values of a stored field", "F=30%"),
    ] = None
    dedup: Annotated[bool, option("drop documents that repeat an earlier one of their split")] = False
    near_dedup: Annotated[bool, option("drop documents that are nearly the same as one that is kept")] = False
    near_dedup_threshold: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        option("the share of word 5-grams that near-duplicates have in common; 0.8 by default", "0..1"),
    ] = None
    dedup_lines: Annotated[
        bool, option("take out of each text the lines that an earlier one has, but not short lines, code or tables")
    ] = False
    decontaminate: Annotated[
        tuple[Name, ...],
        option(
            "drop documents that contain an item of the benchmarks in these files or folders", "PATH", path="always"
        ),
    ] = ()
    decontaminate_field: Annotated[tuple[Name, ...], option("the items' fields to look for; all by default", "F")] = ()
    decontaminate_ngram: Annotated[
        Positive | None, option("how many words in a row make a match; 13 by default", "N")
    ] = None
    decontaminate_common: Annotated[
        Positive | None,
        option("ignore a phrase in over N documents; by default the larger of 10 and 0.001%", "N"),
    ] = None
    weights: Annotated[
        str | tuple[float, ...] | dict[Any, Any],
        option("each dataset's share of train, or with --weights-by each value's, as in en=80,de=20", "70,20,10"),
    ] = ()
    weights_by: Annotated[Name | None, option("mix by this field's values, in place of the datasets", "F")] = None
    weights_unit: Annotated[
        Literal["tokens", "trained-tokens", "records", "bytes"] | None,
        option("what is weighed; tokens by default, or bytes for text"),
    ] = None
    budget: Annotated[
        str | int | float | None, option("in place of --tokens: the size of train in the --weights-unit", "N")
    ] = None
    tokens: Annotated[
        str | int | float | None,
        option(
            "the tokens in train, or bytes of text, such as 10e9 or 10B; by default the most that the weights allow",
            "N",
        ),
    ] = None
    max_epochs: Annotated[
        Annotated[float, Meta(gt=0, le=100_000)] | None,
        option("how many times a mix may use a dataset, which may be a fraction; 1 by default", "E"),
    ] = None
    whole_held_out: Annotated[bool, option("keep held-out splits whole, not sampled to the mix's shares")] = False
    shuffle: Annotated[
        Annotated[int, Meta(ge=0)] | None, option("shuffle each whole split uniformly, with this seed", "SEED")
    ] = None
    pack: Annotated[Annotated[int, Meta(ge=1, le=1 << 24)] | None, option("make rows of N tokens", "N")] = None
    pack_mode: Annotated[
        Literal["concat", "best-fit"] | None,
        option("how to fill rows; concat by default, or best-fit for conversations and prompts"),
    ] = None
    eos_token: Annotated[Name | None, option("end joined documents with this, in place of the EOS", "T")] = None
    no_eos: Annotated[bool, option("join documents with nothing between them, as parts of one text")] = False
    pad_token: Annotated[Name | None, option("pad rows with this, in place of the pad token or the EOS", "T")] = None
    no_pad: Annotated[bool, option("leave rows unpadded, and remove a source's padding")] = False
    labels: Annotated[bool, option("give plain documents labels for a causal language model")] = False
    format: Annotated[
        str | None, option("the format to write; by default bin, or for text that of the first dataset", among=FORMATS)
    ] = None
    shard_tokens: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        option("make equal shards of up to about N tokens; by default 256 MiB, or 100M tokens for llmc", "N"),
    ] = None

    def __post_init__(self) -> None:
        for name, needed in _NEEDS.items():
            if getattr(self, name) and not getattr(self, needed):
                raise UsageError(f"{flag(name)} needs {flag(needed)}.")
        force_setattr(self, "decontaminate", tuple(map(storage.absolute, self.decontaminate)))
        if self.top is not None:
            field, share = read_top(self.top)
            force_setattr(self, "top", f"{field}={Decimal(100 * share.numerator) / share.denominator:f}%")
        self._settle_mix()
        if not self.pack and (self.pack_mode or self.pad_token):
            raise UsageError(f"{'--pack-mode' if self.pack_mode else '--pad-token'} needs --pack, a row's length.")
        if self.target.is_packed_sft:
            self._settle_packed_sft()
        if self.no_pad and self.pad_token:
            raise UsageError("--pad-token has nothing to fill with --no-pad. Leave one of them out.")
        self._require_eos_fit()
        if self.labels and self.target.is_stream and not self.target.keeps_loss_masks:
            raise UsageError(
                f"--format {self.format} holds no labels, since its trainer makes its own. Leave out --labels."
            )
        if self.pack and self.target.is_stream:
            raise UsageError(f"--format {self.format} is one stream, which its trainer cuts itself. Leave out --pack.")
        if self.shard_tokens and self.target.fixed_name:
            raise UsageError(f"--format {self.format} is one file a split. Leave out --shard-tokens.")
        if (most := self.target.most_shard_tokens) and (self.shard_tokens or 0) > most:
            raise UsageError(f"--format {self.format} takes a --shard-tokens of at most {most:,}.")

    def _settle_mix(self) -> None:
        force_setattr(self, "weights", read_weights(self.weights))
        for name in ("tokens", "budget"):
            if (given := getattr(self, name)) is not None:
                force_setattr(self, name, read_token_count(given, flag(name)))
        if isinstance(self.weights, dict) != bool(self.weights_by):
            raise UsageError(
                "To mix by a field, give both the field and its values, as in --weights-by language --weights "
                "en=80,de=20. To mix datasets, give only their numbers, as in --weights 80,20."
            )
        if self.tokens and (self.budget or not self.weighs_lengths):
            raise UsageError("--tokens is for a mix by tokens. Give only --budget, which counts in the --weights-unit.")
        for name in ("weights_unit", "whole_held_out"):
            if getattr(self, name) and not self.mixes:
                raise UsageError(f"{flag(name)} needs --weights or --budget.")

    def _settle_packed_sft(self) -> None:
        if not self.pack:
            raise UsageError(f"--format {self.format} holds packed rows. Give --pack, a row's length.")
        if self.pad_token:
            raise UsageError(f"The trainer of --format {self.format} pads rows itself. Leave out --pad-token.")
        force_setattr(self, "no_pad", True)
        force_setattr(self, "labels", True)

    def _require_eos_fit(self) -> None:
        if self.no_eos and self.eos_token:
            raise UsageError("--eos-token has nothing to add with --no-eos. Leave one of them out.")
        if (self.no_eos or self.eos_token) and not self.joins:
            given = "--no-eos" if self.no_eos else "--eos-token"
            raise UsageError(f"{given} is for --pack and the formats that join documents. Leave it out.")
        if self.no_eos and self.target.eos_first:
            raise UsageError(f"--format {self.format} starts each document with an EOS. Leave out --no-eos.")

    @property
    def target(self) -> "ShardFormat":
        return shard_format(self.format or format_for(None, has_tokens=True))

    @property
    def joins(self) -> bool:
        """Whether documents are joined, so that only an end marker can show where one stops."""
        return self.target.is_stream or self.pack is not None

    @property
    def adds_eos(self) -> bool:
        """Whether an EOS is added to the plain documents that end in no marker."""
        return self.joins and not self.no_eos

    @property
    def best_fit(self) -> bool:
        return self.pack_mode == "best-fit"

    @property
    def reorders(self) -> bool:
        return self.shuffle is not None or self.best_fit or self.repeats

    @property
    def similarity(self) -> float:
        return self.near_dedup_threshold or 0.8

    @property
    def ngram(self) -> int:
        return self.decontaminate_ngram or 13

    @property
    def cleans(self) -> bool:
        return self.dedup or self.near_dedup or self.dedup_lines or bool(self.where or self.top or self.decontaminate)

    @property
    def mixes(self) -> bool:
        return bool(self.weights or self.mix_size or self.max_epochs)

    @property
    def mix_size(self) -> int:
        """0 for the most that the weights allow."""
        return int(self.tokens or self.budget or 0)

    @property
    def weighs_lengths(self) -> bool:
        return self.weights_unit in (None, "tokens", "bytes")

    @property
    def budget_flag(self) -> str:
        return "--budget" if self.budget or not self.weighs_lengths else "--tokens"

    @property
    def epochs(self) -> Fraction:
        return Fraction(str(self.max_epochs or 1))

    @property
    def repeats(self) -> bool:
        return (self.max_epochs or 1) > 1


class ExportRequest(Options, frozen=True, kw_only=True):
    """Input and output"""

    datasets: Annotated[Paths, option("the finished datasets to export; folders or URLs", "DIR", path="always")]
    output: OutputFolder
    overwrite: Annotated[bool, option("replace a dataset that is not an export, or an export with other options")] = (
        False
    )
    append: Annotated[bool, option("keep the published shards, and add the sources' new documents after them")] = False
    max_shrink: MaxShrink = None
    dry_run: Annotated[bool, option("check the call, say what it would do, and write nothing")] = False
    exporting: ExportOptions

    def __post_init__(self) -> None:
        shrink_share(self.max_shrink)
        if self.append and self.overwrite:
            raise UsageError(
                "--append keeps the published shards, and --overwrite replaces them. Leave one of them out."
            )
