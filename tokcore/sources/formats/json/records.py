"""Parses one JSON record. This is what decides: the fast path takes only the lines where it is sure to agree."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tokcore.core.counts import Reject, reject
from tokcore.sources.decoding import invalid_encoding
from tokcore.sources.fields import MISSING, WHOLE_RECORD, Fields, Row
from tokcore.sources.formats.json.structure import passed_limit
from tokcore.sources.nesting import index_in, names_inside

_ODD_NUMBERS = {"-NaN": "NaN", "Inf": "Infinity"}  # Arrow takes these, so they must pass here too.
_STRING_OR_ODD_NUMBER = re.compile(r'"(?:[^"\\]++|\\.)*+"?|-NaN|Inf(?!inity)')
_CUT = "The record breaks off, so the file looks cut. Fetch it again, or mend the record."
_lenient = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) <= 4000 else float(digits))


def parse_record(number: int, line: bytes, fields: Fields) -> Row | Reject:
    if fault := passed_limit(line):
        return reject(number, *fault, line)
    try:
        record = _loads(line.decode().removeprefix("\ufeff"))  # Files joined by `cat` have marks inside.
    except UnicodeDecodeError as error:
        if error.start >= len(line) - 3 and not line.rstrip().endswith(b"}"):
            return reject(number, "malformed_json", f"not valid JSON (it ends inside a character). {_CUT}", line)
        return invalid_encoding(number, line)
    except json.JSONDecodeError as error:
        cure = _CUT if line.lstrip().startswith(b"{") and _breaks_off(error) else "Mend the record."
        detail = f"not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1}). {cure}"
        return reject(number, "malformed_json", detail, line)
    if not isinstance(record, dict):
        return reject(number, "malformed_json", "not a JSON object. Mend the record.", line)
    found = [look_up(record, field.name) for field in fields.all]
    for field, value in zip(fields.all, found, strict=True):
        if value is MISSING and field.required:
            return field.missing(number, field.not_among(_names(record), are_data=True), line)
    return Row(number, found, line)


def _breaks_off(error: json.JSONDecodeError) -> bool:
    """Whether the fault lies in the line's last string, escape, number or word."""
    return error.msg.startswith("Unterminated") or bool(re.fullmatch(r"[\w\\.+-]{0,12}", error.doc[error.pos :]))


def _loads(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # Also for an integer of more digits than Python converts.
        return _lenient.decode(_STRING_OR_ODD_NUMBER.sub(lambda match: _ODD_NUMBERS.get(match[0], match[0]), text))


def look_up(record: dict[str, Any], name: str) -> Any:
    """`a.b` is the key of that name, or else b inside a. A number is an index into a list."""
    literal = record if name == WHOLE_RECORD else record.get(name, MISSING)
    if "." not in name or (literal is not MISSING and literal is not None):
        return literal
    value: Any = record
    for key in name.split("."):
        if value is None:
            break
        if isinstance(value, list) and (index := index_in(key)) is not None:
            value = value[index] if -len(value) <= index < len(value) else MISSING
        else:
            value = value.get(key, MISSING) if isinstance(value, dict) else MISSING
    return literal if value is MISSING else value


def _names(record: dict[str, Any]) -> Iterator[str]:
    yield from record
    for key, value in record.items():
        yield from names_inside(key, value)
