"""A record as people see it in the report and in notebooks: the start of each of its texts, cut into tokens."""

import posixpath
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tokcore.core.columns import IDS, LABELS, MASK, NO_LOSS, SEQ_LENGTHS, ids_name
from tokcore.core.errors import plural
from tokcore.core.schema import Schema
from tokcore.encoders.encoder import FramedEncoder

_CHARS, _FIELD_CHARS, _ORIGINS = 4, 80, 3  # The first is how many characters of a text stand for a token.
_TITLES = {"prompt": "", "completion": "Its completion"}


class ShownToken(NamedTuple):
    text: str
    ids: str
    trained: bool | None  # None where the record has no loss mask.


class ShownText(NamedTuple):
    pieces: list[ShownToken]
    starts_late: bool
    ends_early: bool
    has_tokens: bool = True


class ShownRecord(NamedTuple):
    facts: list[str]
    excerpts: list[tuple[str, ShownText]]  # Each with its title, if it needs one.

    @property
    def has_mask(self) -> bool:
        return any(piece.trained is not None for _, each in self.excerpts for piece in each.pieces)


def shown_record(
    number: int,
    record: Mapping[str, Any],
    origins: Sequence[Mapping[str, Any]],
    schema: Schema,
    encoder: FramedEncoder | None,
    most: int,
) -> ShownRecord:
    """`record` is as a trainer gets it. Each excerpt has up to `most` tokens."""
    facts = [f"Record {number:,}"]
    facts += [f"{posixpath.basename(each['source'])}, line {each['line']}" for each in origins[:_ORIGINS]]
    if len(origins) > _ORIGINS:
        facts.append(f"and {plural(len(origins) - _ORIGINS, 'more document')}")
    facts += [f"{each.name}: {str(record[each.name])[:_FIELD_CHARS]}" for each in schema.fields if not each.is_content]
    if encoder is None:
        texts = [(name if schema.text is None else "", str(record[name])) for name in schema.content_columns]
        return ShownRecord(facts, [(title, _plain_excerpt(text, most * _CHARS)) for title, text in texts])
    if schema.parts:
        parts = [(_TITLES.get(name, f"The {name} answer"), record[ids_name(name)].tolist()) for name in schema.parts]
        return ShownRecord(
            facts, [(title, _excerpt(encoder, ids, most, [bool(title)] * len(ids))) for title, ids in parts]
        )
    length = int(np.sum(record.get(SEQ_LENGTHS, record.get(MASK, len(record[IDS])))))
    ids, labels = np.asarray(record[IDS])[:length].tolist(), np.asarray(record.get(LABELS, ()))
    facts.insert(1, plural(length, "token"))
    if schema.main.labels:
        return ShownRecord(facts, [("", _excerpt(encoder, ids, most, (labels != NO_LOSS).tolist()))])
    target = [("Its target", _excerpt(encoder, labels[labels != NO_LOSS].tolist(), most))] if schema.has_labels else []
    return ShownRecord(facts, [("", _excerpt(encoder, ids, most)), *target])


def _plain_excerpt(text: str, most: int) -> ShownText:
    lines = text[:most].splitlines(keepends=True)
    return ShownText([ShownToken(line, "", None) for line in lines], False, len(text) > most, has_tokens=False)


def _excerpt(encoder: FramedEncoder, ids: list[Any], most: int, trained: list[bool] | None = None) -> ShownText:
    """The text that each token adds. Tokens that make a character only together stay together."""
    # A long prompt would otherwise leave no room for the first answer.
    first = max(0, trained.index(True) - most // 2) if trained and any(trained) and len(ids) > most else 0
    shown = ids[first : first + most]
    pieces, start, before, whole = [], 0, "", encoder.decode(shown)
    for stop in range(1, len(shown) + 1):
        text = encoder.decode(shown[:stop])
        if whole.startswith(text) and len(text) >= len(before):
            is_trained = trained[first + start] if trained else None
            pieces.append(ShownToken(text[len(before) :], shown_ids(shown[start:stop]), is_trained))
            start, before = stop, text
    return ShownText(pieces, starts_late=first > 0, ends_early=len(ids) > first + most)


def shown_ids(tokens: Sequence[Any]) -> str:
    """ELMo's rows are too long to show."""
    return " ".join(str(token) for token in tokens if isinstance(token, int))
