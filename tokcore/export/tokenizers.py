"""Whether the ids of two datasets mean the same, however their tokenizers' files were saved."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from tokcore.core.errors import TokcoreError
from tokcore.dataset.manifest import Manifest
from tokcore.encoders.engine import Engine, UnencodableText
from tokcore.encoders.engine_cache import engine_for
from tokcore.encoders.options import EncodeOptions
from tokcore.encoders.spelling import spellings
from tokcore.shards.folder import Folder

# One vocabulary can serve tokenizers that differ in how they treat case, accents, digits or spaces.
_PROBES = [
    "The Quick Brown Fox doesn't jump, e.g. over 1234567 well-kept DOGS.",
    "  Two spaces,  a\ttab and\n\nlines \n",
    "Über naïve café, ﬁve Ａ, 中文字, русский, 🙂",
    "def f(x_1):\n    return {'a': x_1 ** 2}",
]


def difference_in_meaning(first: tuple[Folder, Manifest], second: tuple[Folder, Manifest]) -> str | None:
    """A phrase for a message, or None if there is no difference."""
    a, b = first[1].tokenizer, second[1].tokenizer
    if (a.vocab_size, a.width) != (b.vocab_size, b.width):
        return f"{a.spec.name} has {a.vocab_size:,} ids, and {b.spec.name} has {b.vocab_size:,}"
    if a.sha256 == b.sha256:
        return None
    names = f"{a.spec.name} and {b.spec.name}" if a.spec.name != b.spec.name else f"two versions of {a.spec.name}"
    try:
        engines = [engine_for(each.tokenizer.spec_in(folder.root), EncodeOptions()) for folder, each in (first, second)]
    except TokcoreError as error:
        return f"{names} have other files, which cannot be compared ({str(error).partition('. ')[0]})"
    definitions = [definition for each in engines if (definition := getattr(each, "definition", None))]
    mine, theirs = (
        map(_tokens, definitions) if len(definitions) == 2 else (dict(enumerate(spellings(e))) for e in engines)
    )
    if mine != theirs:
        number = min(number for number, _ in mine.items() ^ theirs.items())
        return f"id {number} is {mine.get(number)!r} and {theirs.get(number)!r} in {names}"
    if len({(each.markers.before, each.markers.after) for each in engines}) > 1:
        return f"{names} put other markers around a text"
    for text in _PROBES:
        if _ids(engines[0], text) != _ids(engines[1], text):
            return f"{names} give other ids for {text!r}"
    return None


def _tokens(definition: Mapping[str, Any]) -> dict[int, Any]:
    """Of a tokenizer.json. Unlike `spellings`, it tells special tokens apart."""
    vocab = definition["model"]["vocab"]
    pairs = vocab.items() if isinstance(vocab, dict) else ((piece, number) for number, (piece, _) in enumerate(vocab))
    added = {token["id"]: token["content"] for token in definition.get("added_tokens") or []}
    return {number: piece for piece, number in pairs} | added


def _ids(engine: Engine, text: str) -> list[Any] | None:
    try:
        return engine.encode_bare(pa.array([text])).values.tolist()
    except UnencodableText:
        return None
