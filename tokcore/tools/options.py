"""The options of the commands other than `run`, `export` and `versions`."""

import contextlib
import math
import re
from typing import Annotated, Any, Literal

import msgspec

from tokcore import storage
from tokcore.core.errors import UsageError
from tokcore.core.options import Count, Inputs, Name, Options, Paths, Positive, option, pick
from tokcore.encoders.hf_json import SPLIT_PATTERNS
from tokcore.encoders.options import NO_TOKENIZER, EncodeOptions
from tokcore.run.options import MaxRejects, MaxShrink, RejectLimit, RunRequest, TokenizeOptions
from tokcore.sources.options import ReadOptions
from tokcore.steps.options import StepOptions, WordLimits


def read_threshold(given: Any, folder: str = "") -> tuple[str, float]:
    if isinstance(given, tuple):
        return given
    field, _, number = str(given).rpartition("=")
    with contextlib.suppress(ValueError):
        if field and math.isfinite(float(number)):
            return field, float(number)
    raise UsageError(f"--near cannot be {given!r}: give a field and a number, such as quality=0.5.")


Thresholds = Annotated[
    tuple[tuple[str, float], ...],
    option(
        "show the records around this value of a stored field; by default, around each threshold",
        "F=NUMBER",
        each=("near", read_threshold),
    ),
]


DatasetAddress = Annotated[Name, option("the dataset's folder or URL", "DIR")]


class ElmoRequest(Options, frozen=True, kw_only=True):
    """The script's flags (--file_path works as well as --file-path)"""

    file_path: Annotated[Name, option("the folder with news.en.heldout-000NN-of-00050", "DIR", path="always")]
    save_path: Annotated[Name, option("the text file for the lines that are kept", "FILE", path="always")] = "data.txt"
    bin_path: Annotated[Name, option("the folder for 0.bin, 1.bin and so on", "DIR", path="always")] = "bin_path"
    file_num: Annotated[Positive, option("how many shards to read, from 00000", "N")] = 50
    word_len: Annotated[Positive, option("keep lines of at most N words, and pad them to N", "N")] = 8


class Tokenizers(TokenizeOptions, frozen=True, kw_only=True):
    """Tokenizing"""

    tokenizer: Annotated[
        Paths, option("as for run, but give several to compare them; bytes by default", "NAME|PATH", path="if-found")
    ] = ()  # type: ignore[assignment]

    def each(self) -> list[EncodeOptions]:
        shared = msgspec.structs.asdict(self)
        names = dict.fromkeys(self.tokenizer or [EncodeOptions().tokenizer])
        return [pick(EncodeOptions, shared | {"tokenizer": name}) for name in names]


# These are the options of `run`, so that one job file serves both commands.
class PreviewRequest(RunRequest, frozen=True, kw_only=True):
    """Input and output (nothing is written, so the options about the output have no effect)"""

    output: Annotated[
        Name | None,
        option("optional; nothing is written, but this folder is left out of the input", "DIR", path="always"),
    ] = None  # type: ignore[assignment]
    tokenizing: Tokenizers
    sample_bytes: Annotated[int, msgspec.Meta(ge=1024), option("how much text to sample", "N")] = 16 << 20
    near: Thresholds = ()
    by: Annotated[
        Name | None, option("give the bytes a token for each value of this field, not each file", "FIELD")
    ] = None

    @property
    def tokenizes(self) -> bool:
        names = set(self.tokenizing.tokenizer)
        if NO_TOKENIZER in names and len(names) > 1:
            raise UsageError("--tokenizer none has no tokens to compare with another's. Preview it by itself.")
        return NO_TOKENIZER not in names


class VerifyRequest(Options, frozen=True, kw_only=True):
    """Verifying"""

    dataset: Annotated[Name | None, option("the dataset's folder or URL, or the job file that made it", "DIR")] = None
    sample: Annotated[Positive | None, option("also tokenize N random records again from their sources", "N")] = None
    job: Annotated[Name | None, option("the job file whose steps --sample is to run", "JOB.toml")] = None
    no_steps: Annotated[bool, option("leave out the job file's steps; without this, --step adds to them")] = False
    stepping: StepOptions


class InspectRequest(Options, frozen=True, kw_only=True):
    """Inspecting"""

    dataset: DatasetAddress
    split: Annotated[Name, option("the split to take lengths and records from", "NAME")] = "train"
    record: Annotated[
        Annotated[int, msgspec.Meta(ge=0)] | None, option("show only this record, whole; from 0", "N")
    ] = None
    html: Annotated[Name | None, option("also write a report as one self-contained page", "FILE")] = None
    dropped: Annotated[str | None, option("list the dropped records, or those with this reason", "[REASON]")] = None
    limit: Annotated[Count, option("with --dropped: how many to list of each reason; 0 for all", "N")] = 10
    inputs: Annotated[bool, option("list the records and tokens of every input file")] = False
    near: Thresholds = ()

    def __post_init__(self) -> None:
        views = {"--record": self.record is not None, "--dropped": self.dropped is not None, "--inputs": self.inputs}
        views["--near"] = bool(self.near) and not self.inputs
        if len(given := [name for name, is_given in views.items() if is_given]) > 1:
            raise UsageError(f"{given[0]} and {given[1]} do not go together. Leave one of them out.")
        if self.html and self.dropped is not None:
            raise UsageError("--html and --dropped do not go together. The report has a few drops of each reason.")


class FindRequest(Options, frozen=True, kw_only=True):
    """Finding"""

    dataset: DatasetAddress
    phrase: Annotated[Name, option("the text to look for, in any case and with any spacing", "PHRASE")]
    split: Annotated[Name | None, option("look only in this split", "NAME")] = None
    limit: Annotated[Count, option("how many documents to list; 0 for all. All are counted", "N")] = 20


class WhyRequest(Options, frozen=True, kw_only=True):
    """Following a record"""

    dataset: DatasetAddress
    line: Annotated[Name | None, option("a line of an input file, from 1; the path's end will do", "FILE:N")] = None
    id: Annotated[Name | int | None, option("in place of a line: the record's value of a kept field", "VALUE")] = None
    id_field: Annotated[Name | None, option("that field; by default one called id, ..._id, uuid or url", "F")] = None

    def __post_init__(self) -> None:
        if (self.line is None) == (self.id is None) or (self.line and self.id_field):
            raise UsageError("Say which record to follow, with either --line FILE:N or --id VALUE.")
        if self.line and not re.fullmatch(r"(?s).+:0*[1-9][0-9]{0,17}", self.line):
            raise UsageError(f"--line cannot be {self.line!r}: give a file and a line from 1, as in posts.jsonl:7.")


class BuildRequest(Options, frozen=True, kw_only=True):
    """Building (these override the recipe, for every source and for the export)"""

    recipe: Annotated[Name, option("the recipe's file", "RECIPE.toml")]
    output: Annotated[Name | None, option("the folder or URL that the datasets go into", "DIR")] = None
    overwrite: Annotated[bool, option("replace the datasets whose options have changed in the recipe")] = False
    rebuild: Annotated[bool, option("process all the input again, even where it seems unchanged")] = False
    max_rejects: Annotated[str | int | None, option("as for run", "N|P%")] = None
    max_shrink: MaxShrink = None
    dry_run: Annotated[bool, option("check the recipe, say what would be done, and write nothing")] = False


class VocabRequest(Options, frozen=True, kw_only=True):
    """Counting (a word is a run of letters, digits and _)"""

    input: Inputs
    output: Annotated[Name, option("writes PREFIX.tokens; local, or a gs:// or s3:// URL", "PREFIX", path="always")]
    size: Annotated[Positive, option("how many words to keep", "N")]
    lowercase: Annotated[bool, option("count in lower case, and have the encoder lower its text too")] = False
    oov_buckets: Annotated[Count, option("how many ids the other words share, by their hash", "N")] = 1
    max_rejects: MaxRejects = 0
    reading: ReadOptions

    def __post_init__(self) -> None:
        RejectLimit(self.max_rejects)

    @property
    def path(self) -> str:
        return storage.absolute(self.output).removesuffix(".tokens") + ".tokens"


class TrainRequest(Options, frozen=True, kw_only=True):
    """Training"""

    input: Inputs
    output: Annotated[Name, option("a new or empty folder; local, or a gs:// or s3:// URL", "DIR", path="always")]
    vocab_size: Annotated[Positive, option("how many ids, with the 256 bytes and the special tokens", "N")]
    model: Annotated[Literal["bpe", "unigram"], option("byte-level BPE, or Unigram with byte fallback")] = "bpe"
    split_pattern: Annotated[str, option("whose pattern cuts the text into words", among=SPLIT_PATTERNS)] = "cl100k"
    eos_token: Annotated[Name, option("the token that ends a document", "T")] = "<|endoftext|>"
    bos_token: Annotated[Name | None, option("a token that the tokenizer puts before every text", "T")] = None
    pad_token: Annotated[Name | None, option("a token to pad with", "T")] = None
    special_tokens: Annotated[tuple[Name, ...], option("further special tokens", "T")] = ()
    table_mib: Annotated[
        int, msgspec.Meta(ge=1, le=512), option("learn from the commonest distinct words that fit in N MiB", "N")
    ] = 32
    overwrite: Annotated[bool, option("replace a tokenizer that this command has written")] = False
    max_rejects: MaxRejects = 0
    reading: ReadOptions
    stepping: StepOptions
    filtering: WordLimits

    def __post_init__(self) -> None:
        RejectLimit(self.max_rejects)
        if self.vocab_size <= (taken := 256 + len(self.all_special_tokens)):
            raise UsageError(f"The bytes and the special tokens take {taken} ids. Give a larger --vocab-size.")

    @property
    def path(self) -> str:
        return storage.absolute(self.output)

    @property
    def table_bytes(self) -> int:
        return self.table_mib << 20

    @property
    def all_special_tokens(self) -> list[str]:
        """In the order of their ids."""
        return [*dict.fromkeys(filter(None, (self.eos_token, self.bos_token, self.pad_token, *self.special_tokens)))]
