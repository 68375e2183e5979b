"""Fetches a tokenizer's files from the Hugging Face Hub, through its cache."""

import contextlib
import os
import re
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tokcore.core.errors import UsageError, cause_of
from tokcore.storage.clients import patiently, without_secrets

SHORT_NAMES = {
    **{name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")},
    **{name: f"distilbert/{name}" for name in ("distilgpt2", "distilbert-base-uncased")},
    **{f"bert-{size}": f"google-bert/bert-{size}" for size in ("base-uncased", "base-cased", "large-uncased")},
    "bert-base-multilingual-cased": "google-bert/bert-base-multilingual-cased",
    **{name: f"FacebookAI/{name}" for name in ("roberta-base", "roberta-large", "xlm-roberta-base")},
    **{name: f"google-t5/{name}" for name in ("t5-small", "t5-base", "t5-large")},
}
_TIMEOUT_SECONDS = 30
_CONFIGS = ("tokenizer_config.json", "config.json")


def is_model_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", name, re.ASCII))


def fetch(name: str, wanted: Callable[[Collection[str]], list[str]], hint: str) -> str:
    """A local folder with the files that `wanted` picks from the model's, the vocabulary first.

    Offline, the cache answers alone.
    """
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    repository, _, revision = name.partition("@")
    repository = SHORT_NAMES.get(repository, repository)

    def download(file: str) -> str:
        """Gives the folder of the commit."""
        path = patiently(partial(hub.hf_hub_download, repository, file, revision=revision or None), reconnects=False)
        return os.path.normpath(path[: -len(file)])

    try:
        ask = partial(hub.model_info, repository, revision=revision or None, timeout=_TIMEOUT_SECONDS)
        model = patiently(ask, reconnects=False)
        files = wanted([each.rfilename for each in model.siblings or ()])
        if not files:
            raise UsageError(f"The model {name} has no tokenizer files. Name the model that it was trained from.")
        if set(_CONFIGS).isdisjoint(files):
            with contextlib.suppress(EntryNotFoundError):  # The cache then notes that there is none.
                download(_CONFIGS[0])
        with ThreadPoolExecutor() as pool:
            folders = set(pool.map(download, files[1:]))
        # The vocabulary comes last. Offline, one without the rest would load, and give other ids.
        if folders - {folder := download(files[0])}:
            raise UsageError(f"The model {name} changed while it was fetched. Run again.")
        return folder
    except UsageError:
        raise
    except Exception as error:  # Which HTTP library's errors these are depends on the version of huggingface_hub.
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (400, 401, 403, 404):
            raise UsageError(
                f"Unknown tokenizer {name}: no such file, folder or Hugging Face model.{hint} "
                "For a private or gated model, set HF_TOKEN."
            ) from error
        if cached := _cached_folder(repository, revision, wanted):
            return cached
        raise UsageError(
            f"Cannot get the tokenizer {name} from Hugging Face ({without_secrets(cause_of(error))}).{hint} "
            "Check the name and the network, or give the path of its folder."
        ) from error


def _cached_folder(repository: str, revision: str, wanted: Callable[[Collection[str]], list[str]]) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    if not any(try_to_load_from_cache(repository, file, revision=revision or None) for file in _CONFIGS):
        return None  # Another program fetched the vocabulary alone.
    for file in ("tokenizer.json", "tokenizer_config.json", "config.json", "vocab.json", "vocab.txt"):
        found = try_to_load_from_cache(repository, file, revision=revision or None)
        if isinstance(found, str) and wanted(os.listdir(os.path.dirname(found))):
            return os.path.dirname(found)
    return None
