"""The tokenizer families, and the small description of one tokenizer that travels to workers."""

import hashlib
import unicodedata
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

import msgspec

from tokcore import storage
from tokcore.core.errors import TokcoreError
from tokcore.core.options import json_digest
from tokcore.encoders.engine import Corrections, Engine, EngineSource, UncorrectedTokenizer

# The tokenizer families: the files that each is made from, and the library that decides its ids.


class Family(NamedTuple):
    loader: str  # module:function, imported only when used.
    engine: str
    engine_version: Callable[[], str]  # As much of the version as can change ids.
    files: tuple[str, ...] = ()  # A name, or *.suffix. None for a built-in tokenizer.
    optional_files: tuple[str, ...] = ()
    takes_prefix_space: bool = False
    reads_config: bool = True  # Whether a config.json beside its files is its own.
    config_keys: tuple[str, ...] = ()  # What it needs from there, beyond the special tokens.
    drafter: str = ""  # module:function, for a family that runs on tokenizers.

    def load(self, source: EngineSource) -> Engine:
        return _imported(self.loader)(source)

    def draft(self, source: EngineSource) -> UncorrectedTokenizer:
        return _imported(self.drafter)(source)


def _imported(name: str) -> Any:
    module, function = name.split(":")
    return getattr(import_module(f"tokcore.encoders.{module}"), function)


def _tokenizers_version() -> str:
    return ".".join(import_module("tokenizers").__version__.split(".")[:2])


def _first_version() -> str:
    return "1"


def _sentencepiece_version() -> str:
    return import_module("sentencepiece").__version__  # Even a patch release has broken ties another way.


def _unicode_version() -> str:
    return unicodedata.unidata_version  # Python's, which decides what a letter is and what its lower case is.


_TOKENIZERS = ("tokenizers", _tokenizers_version)
_ADDED = ("added_tokens.json",)
_KIND = ("tokenizer_class", "model_type", "additional_special_tokens")
CONVERTED = "converted-sentencepiece"  # A SentencePiece model that has a configuration beside it.

# In order of preference, where a folder holds the files of several.
FAMILIES = {
    "bytes": Family("utf8:load", "tokcore", _first_version),
    "elmo": Family("elmo:load", "tokcore", _first_version),
    "tokenizer.json": Family(
        "hf.engine:load", *_TOKENIZERS, ("tokenizer.json",), takes_prefix_space=True, drafter="hf.engine:draft"
    ),
    "vocab.json": Family(
        "vocab_files:load_bpe",
        *_TOKENIZERS,
        ("vocab.json", "merges.txt"),
        _ADDED,
        True,
        config_keys=_KIND,
        drafter="vocab_files:draft_bpe",
    ),
    "vocab.txt": Family(
        "vocab_files:load_wordpiece",
        *_TOKENIZERS,
        ("vocab.txt",),
        _ADDED,
        config_keys=(*_KIND, "vocab_size"),
        drafter="vocab_files:draft_wordpiece",
    ),
    "sentencepiece": Family("spm_engine:SentencePieceEngine", "sentencepiece", _sentencepiece_version, ("*.model",)),
    CONVERTED: Family("spm_conversion:load", *_TOKENIZERS, ("*.model",), drafter="spm_conversion:draft"),
    "tfds-bytes": Family("tfds.engines:TfdsByteEngine", "tokcore", _first_version, ("*.bytes",), reads_config=False),
    "tfds-tokens": Family(
        "tfds.engines:TokenEngine",
        "Python's Unicode",
        _unicode_version,
        ("*.tokens",),
        ("*.tokens.tokenizer",),
        reads_config=False,
    ),
    "tfds-subwords": Family(
        "tfds.engines:SubwordEngine", "Python's Unicode", _unicode_version, ("*.subwords",), reads_config=False
    ),
}


# A small description of a tokenizer, which travels to workers and stands in the manifest.

_UNCORRECTED = Corrections()


class TokenizerFile(msgspec.Struct, frozen=True):
    path: str
    sha256: str


class TokenizerSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    family: str
    engine: str
    engine_version: str
    files: dict[str, TokenizerFile]  # By role, such as "tokenizer.json" or "*.model".
    settings: dict[str, Any]
    corrections: Corrections = _UNCORRECTED

    def __post_init__(self) -> None:
        if self.corrections == _UNCORRECTED:  # JSON omits only the very default, and not a worker's copy of it.
            msgspec.structs.force_setattr(self, "corrections", _UNCORRECTED)

    @classmethod
    def of(cls, name: str, family: str, paths: Mapping[str, str], settings: dict[str, Any]) -> "TokenizerSpec":
        files = {role: TokenizerFile(path, storage.sha256_of(path)) for role, path in paths.items()}
        kind = FAMILIES[family]
        return cls(name, family, kind.engine, kind.engine_version(), files, dict(sorted(settings.items())))

    @property
    def sha256(self) -> str:
        """Of all that decides a text's ids, whatever the tokenizer is called and wherever it lies."""
        return self._hash_with(msgspec.structs.replace(self.corrections, ids={}))

    @property
    def key(self) -> str:
        """Like `sha256`, but the choice of the EOS and the pad token counts too."""
        return self._hash_with(self.corrections)

    def _hash_with(self, corrections: Corrections) -> str:
        content: list[Any] = [self.family, {role: file.sha256 for role, file in self.files.items()}, self.settings]
        content += [corrections] if corrections != Corrections() else []
        return json_digest(content)

    def read_files(self) -> dict[str, bytes]:
        return {role: self._read(file) for role, file in self.files.items()}

    def _read(self, file: TokenizerFile) -> bytes:
        try:
            data = storage.read_bytes(file.path)
        except FileNotFoundError:
            raise TokcoreError(f"The tokenizer's file {file.path} is missing. Run the job again.") from None
        if hashlib.sha256(data).hexdigest() != file.sha256:
            raise TokcoreError(f"The tokenizer's file {file.path} has changed. Run the job again.")
        return data

    def source(self, parse_special_tokens: bool, add_prefix_space: bool) -> EngineSource:
        paths = {role: file.path for role, file in self.files.items()}
        switches = (parse_special_tokens, add_prefix_space)
        return EngineSource(self.name, self.read_files(), self.settings, *switches, paths, self.corrections)

    @property
    def installed_engine_version(self) -> str:
        return FAMILIES[self.family].engine_version()

    def require_same_engine(self) -> None:
        if self.installed_engine_version != self.engine_version:
            raise TokcoreError(
                f"This machine has {self.engine} {self.installed_engine_version}, which can give other ids than the "
                f"job's {self.engine_version}. Install {self.engine} {self.engine_version} here."
            )


class TokenizerRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    spec: TokenizerSpec  # In a manifest, its files' paths are relative to the dataset's folder.
    sha256: str
    vocab_size: int
    width: int
    eos_id: int | tuple[int, ...] | None
    pad_id: int | tuple[int, ...] | None
    accelerator: str | None = None  # For the record only. It gives the engine's ids, so no hash includes it.

    def spec_in(self, root: str) -> TokenizerSpec:
        """The spec of a manifest's tokenizer, pointing at the dataset's own copy of the files."""
        files = {role: TokenizerFile(f"{root}/{file.path}", file.sha256) for role, file in self.spec.files.items()}
        return msgspec.structs.replace(self.spec, files=files)
