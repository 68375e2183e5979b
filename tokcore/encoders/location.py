"""Where a tokenizer's files are, on disk or on the Hugging Face Hub, and which family they belong to."""

import contextlib
import os
import posixpath
import re
from codecs import BOM_UTF8
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

import msgspec

from tokcore import storage
from tokcore.core.errors import UsageError, cause_of, suggestion
from tokcore.encoders.engine import LoadedFile
from tokcore.encoders.spec import FAMILIES
from tokcore.storage.clients import patiently, without_secrets

_SHORT_NAMES = {
    **{name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")},
    **{name: f"distilbert/{name}" for name in ("distilgpt2", "distilbert-base-uncased")},
    **{f"bert-{size}": f"google-bert/bert-{size}" for size in ("base-uncased", "base-cased", "large-uncased")},
    "bert-base-multilingual-cased": "google-bert/bert-base-multilingual-cased",
    **{name: f"FacebookAI/{name}" for name in ("roberta-base", "roberta-large", "xlm-roberta-base")},
    **{name: f"google-t5/{name}" for name in ("t5-small", "t5-base", "t5-large")},
}
_TIMEOUT_SECONDS = 30
CONFIG_FILES = (
    "generation_config.json",
    "config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "added_tokens.json",
)
_CONFIGS = ("tokenizer_config.json", "config.json")

_BUILT_IN = [name for name, family in FAMILIES.items() if not family.files]
_PATTERNS = list(dict.fromkeys(pattern for family in FAMILIES.values() for pattern in family.files))
_SAVED_BY_TFDS = ("*.tokens", "*.subwords", "*.bytes")
_RARER_PATTERNS = ("*.model.v*", "tekken*.json")  # Looked for only in a folder with none of the others.
_HEAD_BYTES = 4096
_BY_BEGINNING = {
    "*.tiktoken": rb"([A-Za-z0-9+/]{2,}=* \d+\r?\n){2}",
    "*.model": rb"\n.\n[^\x15]{1,64}\x15",  # A first piece, and then its score.
    "*.bytes": rb"### ByteTextEncoder",
    "*.tokens": rb"### TokenTextEncoder",
    "*.subwords": rb"### SubwordTextEncoder",
    "merges.txt": rb"#version",
    "vocab.txt": rb"(.*\n)?\[UNK\]\r?\n",
}


class Place(NamedTuple):
    folder: str
    names: Collection[str]
    chosen: str | None = None  # The file that the user named.


def locate(name: str, also: Collection[str] = ()) -> Place | None:
    """Where the tokenizer's files are, or None for a built-in one.

    From the Hub, the files that match a pattern in `also` are fetched too.
    """
    if name in _BUILT_IN:
        return None
    path = storage.absolute(name)
    if not storage.stat(path) and not os.path.isdir(path) and name not in _SHORT_NAMES:
        # save_to_file and `tokcore vocab` take a prefix, so users give that too.
        path = next(filter(storage.stat, (pattern.replace("*", path) for pattern in _SAVED_BY_TFDS)), path)
    if storage.stat(path):
        folder, chosen = posixpath.split(path.replace(os.sep, "/"))
        return Place(folder, _names_in(folder), chosen)
    if storage.is_remote(path) or os.path.isdir(path):
        names = _names_in(path)
        # An output folder called gpt2 must not hide the model of that name.
        if name not in _SHORT_NAMES or _preferred_file(name, names):
            return Place(path, names)
    if not _is_model_name(name) or any(fnmatchcase(name, "*" + p.lstrip("*")) for p in _PATTERNS):
        raise UsageError(f"No such tokenizer file or folder: {name}. Check the path.")
    folder = _fetch(name, also)
    return Place(folder, _names_in(folder))


def _names_in(folder: str) -> list[str]:
    if storage.is_remote(folder):
        return sorted(name for name in storage.list_files(folder) if "/" not in name)
    with storage.explained("list", folder):
        return sorted(os.listdir(folder))


# Fetching from the Hugging Face Hub, through its cache.


def _is_model_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", name, re.ASCII))


def _wanted(name: str, names: Collection[str], also: Collection[str] = ()) -> list[str]:
    """Those of a model's files that are fetched, the vocabulary first. Empty if it has no vocabulary."""
    others = [each for each in names if any(fnmatchcase(each, pattern) for pattern in (*CONFIG_FILES, *also))]
    names = [each for each in names if "/" not in each]
    first = _preferred_file(name, names)
    if not first:
        return []
    role = _role_by_name(first)
    return list(dict.fromkeys([*(_files_with(name, names, first, role)[1].values() if role else [first]), *others]))


def _fetch(name: str, also: Collection[str]) -> str:
    """A local folder with the model's tokenizer files. Offline, the cache answers alone."""
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

    repository, _, revision = name.partition("@")
    repository = _SHORT_NAMES.get(repository, repository)

    def download(file: str) -> str:
        """Gives the folder of the commit."""
        path = patiently(partial(hub.hf_hub_download, repository, file, revision=revision or None), reconnects=False)
        return os.path.normpath(path[: -len(file)])

    try:
        ask = partial(hub.model_info, repository, revision=revision or None, timeout=_TIMEOUT_SECONDS)
        model = patiently(ask, reconnects=False)
        files = _wanted(name, [each.rfilename for each in model.siblings or ()], also)
        if not files:
            raise UsageError(f"The model {name} has no tokenizer files. Name the model that it was trained from.")
        if set(_CONFIGS).isdisjoint(files):
            with contextlib.suppress(EntryNotFoundError):  # The cache then knows offline that there is none.
                download(_CONFIGS[0])
        with ThreadPoolExecutor() as pool:
            folders = set(pool.map(download, files[1:]))
        # The vocabulary is fetched last. If it were in the cache alone, it would load offline and give other ids.
        folder = download(files[0])
        if folders - {folder}:
            raise UsageError(f"The model {name} changed while it was fetched. Run again.")
        return folder
    except UsageError:
        raise
    except Exception as error:  # Which HTTP library's errors these are depends on the version of huggingface_hub.
        hint = suggestion(name, [*_BUILT_IN, *_SHORT_NAMES])
        is_refused = isinstance(error, HfHubHTTPError) and error.response.status_code in (400, 401, 403, 404)
        if is_refused or isinstance(error, HFValidationError):
            raise UsageError(
                f"Unknown tokenizer {name}: no such file, folder or Hugging Face model.{hint} "
                "For a private or gated model, set HF_TOKEN."
            ) from error
        if cached := _cached_folder(name, repository, revision):
            return cached
        raise UsageError(
            f"Cannot get the tokenizer {name} from Hugging Face ({without_secrets(cause_of(error))}).{hint} "
            "Check the name and the network, or give the path of its folder."
        ) from error


def _cached_folder(name: str, repository: str, revision: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    if not any(try_to_load_from_cache(repository, file, revision=revision or None) for file in _CONFIGS):
        return None  # Another program fetched the vocabulary alone.
    for file in ("tokenizer.json", "tokenizer_config.json", "config.json", "vocab.json", "vocab.txt", "tekken.json"):
        found = try_to_load_from_cache(repository, file, revision=revision or None)
        if isinstance(found, str) and _wanted(name, os.listdir(os.path.dirname(found))):
            return os.path.dirname(found)
    return None


# Telling which role a file has in which family: by its content, and where that shows nothing, by its name.


def files_at(name: str, folder: str, names: Collection[str], chosen: str | None) -> tuple[str, dict[str, str]]:
    """The family of the folder's tokenizer, or of the `chosen` file's, and its files' paths by role."""
    chosen = chosen or _preferred_file(name, names)
    if not chosen:
        raise UsageError(f"{name} holds no tokenizer. It needs one of {', '.join(_PATTERNS)}.")
    by_content, by_name = _role_by_content(f"{folder}/{chosen}"), _role_by_name(chosen)
    # Among TFDS's files the suffix decides, as it does in TFDS, so one with another's content is refused on loading.
    role = by_name if by_name in _SAVED_BY_TFDS and by_content in _SAVED_BY_TFDS else by_content or by_name
    if not role:
        raise UsageError(f"{name} is not a tokenizer's file. Give one of {', '.join(_PATTERNS)}, or its folder.")
    family, files = _files_with(name, names, chosen, role)
    for other in files.keys() - {role}:
        _head(f"{folder}/{files[other]}")  # Refuses a broken link or a Git LFS pointer.
    return family, {role: f"{folder}/{file}" for role, file in files.items()}


def _preferred_file(name: str, names: Collection[str]) -> str | None:
    """The file by which a folder's tokenizer is loaded, if it has one."""
    for pattern in (*_PATTERNS, *_RARER_PATTERNS):
        found = sorted(each for each in names if fnmatchcase(each, pattern) and not each.startswith("."))
        if len(found) > 1:
            raise UsageError(f"{name} holds several tokenizers: {', '.join(found)}. Give the path of one.")
        if found:
            return found[0]
    return None


def _files_with(name: str, names: Collection[str], chosen: str, role: str) -> tuple[str, dict[str, str]]:
    """The family in which the file `chosen` has that role, and all its files by role."""
    kind, family = next((kind, family) for kind, family in FAMILIES.items() if role in family.files)
    # A prefix, as in gpt2-vocab.json and gpt2-merges.txt, is shared by the files of one tokenizer.
    prefix = chosen.removesuffix(role.lstrip("*")) if chosen.endswith(role.lstrip("*")) else ""
    files = {each: prefix + each.lstrip("*") for each in (*family.files, *family.optional_files)} | {role: chosen}
    for each in family.files:
        if files[each] not in names:
            raise UsageError(f"{name}: {chosen} needs {files[each]} beside it. Copy it from the same model.")
    return kind, {role: file for role, file in files.items() if file in names}


def _role_by_name(file: str) -> str | None:
    by_name = [role for role in _PATTERNS if file.endswith(role.lstrip("*"))]
    # Any other .json is taken for a tokenizer.json, and any other .txt for a vocab.txt.
    alone = [family.files[0] for family in FAMILIES.values() if len(family.files) == 1]
    by_suffix = [role for role in alone if role.rpartition(".")[2] == file.rpartition(".")[2].lower()]
    return next(iter(by_name + by_suffix), None)


def _role_by_content(path: str) -> str | None:
    head = _head(path)
    if head.lstrip().startswith(b"{") and (role := _role_of_json(path)):
        return role
    return next((role for role, start in _BY_BEGINNING.items() if re.match(start, head, re.DOTALL)), None)


def _role_of_json(path: str) -> str | None:
    try:
        parts = LoadedFile(storage.read_bytes(path), path).json(dict[str, msgspec.Raw])
    except ValueError:
        return None
    if parts and all(bytes(part).isdigit() for part in parts.values()):
        return "vocab.json"
    if {"config", "vocab"} <= parts.keys():
        return "tekken.json"
    if "model" not in parts and parts.keys() & {"tokenizer_class", "model_type", "eos_token", "added_tokens_decoder"}:
        raise UsageError(f"{path} is a model's configuration, and holds no vocabulary. Give its folder.")
    return "tokenizer.json" if "model" in parts else None


def _head(path: str) -> bytes:
    if not storage.stat(path):
        raise UsageError(f"The tokenizer's file {path} is a broken link. Fetch it again.")
    with storage.open_read(path) as file:
        head = file.read(_HEAD_BYTES).removeprefix(BOM_UTF8)
    refuse_pointer(head, path)
    return head


def refuse_pointer(data: bytes, path: str) -> None:
    if data.startswith(b"version https://git-lfs"):
        raise UsageError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs install && git lfs pull` in its "
            "repository, or give the model's Hugging Face name."
        )
