"""The tokenizer families, and the small description of one tokenizer that goes to workers and into the manifest."""

import hashlib
import unicodedata
from collections.abc import Mapping
from importlib import import_module
from pkgutil import resolve_name
from typing import Any, NamedTuple

import msgspec

from tokcore import storage
from tokcore.core.errors import TokcoreError
from tokcore.core.options import json_digest
from tokcore.encoders.engine import Corrections, Engine, EngineSource, LoadedFile, UncorrectedTokenizer

_ADDED = ("added_tokens.json",)
_KIND = ("tokenizer_class", "model_type", "additional_special_tokens")
_UNCORRECTED = Corrections()
_OWN, _TOKENIZERS = "tokcore", "tokenizers"
_UNICODE = "Python's Unicode"  # It decides what a letter is, and what its lower case is.
CONVERTED = "converted-sentencepiece"  # A SentencePiece model that has a configuration beside it.


class Family(NamedTuple):
    """A kind of tokenizer: the files that it is made from, and the library that decides its ids."""

    engine: str  # The library's name, for the manifest and for messages.
    files: tuple[str, ...] = ()  # Each is a name or *.suffix. A built-in tokenizer has none.
    optional_files: tuple[str, ...] = ()
    # These two are given as module:name in this package, and are imported only when used.
    loader: str = ""  # Makes the engine. With none, the draft runs on the tokenizers library.
    drafter: str = ""  # Makes a tokenizer.json of the files, for a family that runs on the tokenizers library.
    takes_prefix_space: bool = False
    reads_config: bool = True  # Whether a config.json beside its files is its own.
    config_keys: tuple[str, ...] = ()  # What it needs from there, beyond the special tokens.

    def load(self, source: EngineSource) -> Engine:
        if self.loader:
            return _imported(self.loader)(source)
        return _imported("hf_engine:HuggingFaceEngine")(self.draft(source), source)

    def draft(self, source: EngineSource) -> UncorrectedTokenizer:
        return _imported(self.drafter)(source)


def _imported(name: str) -> Any:
    return resolve_name(f"tokcore.encoders.{name}")


def _installed_version(engine: str) -> str:
    """As much of its version as can change ids. Even a patch release of sentencepiece has broken ties another way."""
    if engine == _OWN:
        return "1"
    if engine == _UNICODE:
        return unicodedata.unidata_version
    version = import_module(engine).__version__
    return ".".join(version.split(".")[:2]) if engine == _TOKENIZERS else version


# In order of preference, where a folder holds the files of several.
FAMILIES = {
    "bytes": Family(_OWN, loader="engine:ByteEngine"),
    "elmo": Family(_OWN, loader="elmo:ElmoEngine"),
    "tokenizer.json": Family(_TOKENIZERS, ("tokenizer.json",), drafter="hf_engine:draft", takes_prefix_space=True),
    "vocab.json": Family(
        _TOKENIZERS,
        ("vocab.json", "merges.txt"),
        _ADDED,
        loader="vocab_files:load_bpe",
        drafter="vocab_files:draft_bpe",
        takes_prefix_space=True,
        config_keys=_KIND,
    ),
    "vocab.txt": Family(
        _TOKENIZERS,
        ("vocab.txt",),
        _ADDED,
        loader="vocab_files:load_wordpiece",
        drafter="vocab_files:draft_wordpiece",
        config_keys=(*_KIND, "vocab_size"),
    ),
    "sentencepiece": Family("sentencepiece", ("*.model",), loader="spm_engine:SentencePieceEngine"),
    CONVERTED: Family(_TOKENIZERS, ("*.model",), drafter="spm_model:draft"),
    "tekken": Family(_TOKENIZERS, ("tekken.json",), drafter="rank_files:draft_tekken", reads_config=False),
    "tiktoken": Family(_TOKENIZERS, ("*.tiktoken",), drafter="rank_files:draft_tiktoken", reads_config=False),
    "tfds-bytes": Family(_OWN, ("*.bytes",), loader="tfds_engines:TfdsByteEngine", reads_config=False),
    "tfds-tokens": Family(
        _UNICODE, ("*.tokens",), ("*.tokens.tokenizer",), loader="tfds_engines:TokenEngine", reads_config=False
    ),
    "tfds-subwords": Family(_UNICODE, ("*.subwords",), loader="tfds_engines:SubwordEngine", reads_config=False),
}


class TokenizerFile(msgspec.Struct, frozen=True):
    path: str
    sha256: str


class TokenizerSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that a worker needs to load a tokenizer, and to be sure that it is the launcher's."""

    name: str
    family: str
    engine: str
    engine_version: str
    files: dict[str, TokenizerFile]  # By role, such as "tokenizer.json" or "*.model".
    settings: dict[str, Any]
    corrections: Corrections = _UNCORRECTED
    is_public: bool = False  # The name is tokcore's own or the Hub's, and no path.

    def __post_init__(self) -> None:
        # msgspec omits a default only if it is the same object, and a worker's copy is merely equal.
        if self.corrections == _UNCORRECTED:
            msgspec.structs.force_setattr(self, "corrections", _UNCORRECTED)

    @classmethod
    def of(cls, name: str, family: str, paths: Mapping[str, str], settings: dict[str, Any]) -> "TokenizerSpec":
        files = {role: TokenizerFile(path, storage.sha256_of(path)) for role, path in paths.items()}
        engine = FAMILIES[family].engine
        return cls(name, family, engine, _installed_version(engine), files, dict(sorted(settings.items())))

    @property
    def sha256(self) -> str:
        """A hash of all that decides a text's ids. The tokenizer's name and place do not count."""
        return self._hash_with(msgspec.structs.replace(self.corrections, ids={}))

    @property
    def key(self) -> str:
        """Like `sha256`, but the choice of the EOS and the pad token counts too."""
        return self._hash_with(self.corrections)

    def _hash_with(self, corrections: Corrections) -> str:
        content: list[Any] = [self.family, {role: file.sha256 for role, file in self.files.items()}, self.settings]
        if corrections != _UNCORRECTED:
            content.append(corrections)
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

    def source(self, parse_special_tokens: bool = False, add_prefix_space: bool = False) -> EngineSource:
        files = {role: LoadedFile(self._read(file), file.path) for role, file in self.files.items()}
        return EngineSource(self.name, files, self.settings, parse_special_tokens, add_prefix_space, self.corrections)

    def require_same_engine(self) -> None:
        installed = _installed_version(FAMILIES[self.family].engine)
        if installed != self.engine_version:
            raise TokcoreError(
                f"This machine has {self.engine} {installed}, which can give other ids than the "
                f"job's {self.engine_version}. Install {self.engine} {self.engine_version} here."
            )


class TokenizerRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a manifest says of its tokenizer."""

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
