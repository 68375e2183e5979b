"""The limit on a template's work. It counts steps and characters, never time, so every machine stops alike.

The meter sees every value that a template makes, so the opaque text with which `renderer` probes one is here too.
"""

import re
from collections.abc import ItemsView, KeysView, ValuesView
from typing import Any, NoReturn

from tokcore.core.errors import TokcoreError

ITEM = 16  # What one item of a list counts for, where a character counts for 1.
METER = "the meter"  # Its name among a template's variables, which no template can spell.
_WORK, _SIZE = 1 << 26, 1 << 23
_COLLECTIONS = (list, tuple, set, frozenset, KeysView, ValuesView, ItemsView)
_METHOD_OF_FILTER = {"trim": "strip", "replace": "replace", "center": "center", "indent": "expandtabs"}  # As costly.
_ENDLESS = 1 << 62
_PERCENT_FIELD = re.compile(r"[%)][-#0 +]*+([\d*]*+)\.?([\d*]*+)")  # A field may start with a (name).


class LookedAt(BaseException):
    """A template tried to read an opaque text. It is no Exception, since Jinja would catch some of those."""


class Opaque:
    """Stands for any text that is not blank. It can be trimmed, added to other texts and written, and nothing else.

    So a template that renders with it writes the same around every such text.
    """

    __slots__ = ("_around",)

    def __init__(self, around: str | None = None) -> None:
        self._around = around  # What has been added to it. None if it is still a message's text alone.

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            return str  # For `is string`.
        if name == "strip" and _own(self) is None:
            return lambda characters=None: self if characters is None else _look()
        return _look()

    def __bool__(self) -> bool:
        return True

    def __add__(self, other: Any) -> "Opaque":
        return Opaque(_known_part(self) + _known_part(other))

    def __radd__(self, other: Any) -> "Opaque":
        return Opaque(_known_part(other) + _known_part(self))


def _known_part(text: Any) -> str:
    """A string itself, or what has been added to an opaque text."""
    return (_own(text) or "") if type(text) is Opaque else text if type(text) is str else _look()


def _own(text: Opaque) -> str | None:
    return object.__getattribute__(text, "_around")


def _look(*_: Any) -> NoReturn:
    raise LookedAt


for _name in ("str", "repr", "format", "hash", "eq", "ne", "len", "iter", "contains", "getitem", "int", "float"):
    setattr(Opaque, f"__{_name}__", _look)


class TooMuchWork(TokcoreError):
    def __init__(self, *_: Any) -> None:
        super().__init__(
            "The chat template was stopped, since it loops, recurses or writes far more than the conversation can "
            "need. Mend it, or give another with --chat-template."
        )


def size_of(value: Any, most: float = float("inf")) -> int:
    """About the length of `value` when printed. It stops counting at `most`."""
    size, waiting = 0, [value]
    while waiting and size <= most:
        value = waiting.pop()
        if type(value) is str:
            size += len(value)
        elif type(value) is Opaque:
            size += len(_known_part(value))
        elif isinstance(value, dict):
            size += 2 * ITEM * len(value)
            waiting += value
            waiting += value.values()
        elif isinstance(value, int):
            bits = value.bit_length()
            size += bits if bits <= 64 else 4 * bits * bits  # Arithmetic on long numbers is quadratic.
        elif isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, range):
            size += ITEM * len(value)
        elif isinstance(value, _COLLECTIONS):
            size += ITEM * len(value)
            waiting += value
    return size


class Meter:
    """For one rendering. The allowance grows with the conversation, which is measured only if the base runs out."""

    __slots__ = ("_given", "_largest", "_left")

    def __init__(self, given: dict[str, Any]) -> None:
        self._given: dict[str, Any] | None = given
        self._left, self._largest = _WORK, _SIZE

    def spend(self, work: int) -> bool:
        self._left -= work
        if self._left < 0:
            self._extend(0)
        return True

    def reserve(self, size: int) -> None:
        """Before or after one value of that size is made."""
        self._left -= size
        if self._left < 0 or size > self._largest:
            self._extend(size)

    def weigh(self, value: Any) -> Any:
        """Pays for a value that was made or is about to be read, and hands it back."""
        if type(value) is str:
            size = len(value)
        elif value is None or type(value) is bool:
            return value
        elif (size := size_of(value, self._largest)) > self._largest:
            self._extend(size)
            size = size_of(value, self._largest)
        self._left -= size
        if self._left < 0 or size > self._largest:
            self._extend(size)
        return value

    def write(self, value: Any) -> str:
        """The same for what goes into the rendering, as text."""
        return _known_part(value) if type(self.weigh(value)) is Opaque else str(value)

    def skim(self, value: Any) -> Any:
        """The same for a slice, whose items were paid for before."""
        self.spend(len(value) * (ITEM if isinstance(value, list | tuple) else 1))
        return value

    def search(self, value: Any) -> Any:
        """The same for what `in` looks through."""
        return value if type(value) is dict else self.weigh(value)

    def _extend(self, size: int) -> None:
        if self._given is not None:
            # Real templates look through all the messages for each one, and some copy all the text as often.
            given, count = size_of(list(self._given.values())), len(self._given["messages"])
            self._left += given * (512 + 8 * count) + count * (100_000 + 4_000 * count)
            self._largest += 16 * given
            self._given = None
        if self._left < 0 or size > self._largest:
            raise TooMuchWork


# What the operations that can make much from little would cost, so that they are stopped before they start.


def cost_of_method(name: str, subject: Any, arguments: list[Any]) -> int:
    match name:
        case "strip" | "lstrip" | "rstrip" | "rsplit" | "rfind" | "rindex" | "rpartition":
            return size_of(subject) * size_of(arguments) // 256 if arguments else 0
        case "replace":
            texts = [_text(each) for each in arguments]  # A filter's named arguments come in any order.
            sizes = (_text(subject).count(old) * len(new) for old in texts[:3] for new in texts if new is not old)
            return max(sizes, default=0)
        case "join":
            return sum(map(_count, arguments)) * len(subject)
        case "format" | "format_map":
            return _of_braces(subject, arguments)
        case "center" | "ljust" | "rjust" | "zfill" | "to_bytes":
            return _amount(arguments)
        case "expandtabs":
            text = _text(subject)
            return (len(text.splitlines()) + text.count("\t") + 1) * _amount(arguments)
        case "translate":
            return size_of(subject) * (1 + _amount(arguments))
        case "encode" | "decode":  # Punycode is quadratic.
            return _quadratic(subject, arguments)
    return 0


def cost_of_filter(name: str, subject: Any, arguments: list[Any]) -> int:
    """Or of a test."""
    if name in _METHOD_OF_FILTER:
        return cost_of_method(_METHOD_OF_FILTER[name], subject, arguments)
    match name:
        case "join":
            return _count(subject) * size_of(arguments)
        case "format":
            return _of_percents(subject, arguments)
        case "batch" | "slice":
            return _amount([each for each in arguments if isinstance(each, int)]) * (64 + size_of(arguments))
        case "round":
            return _amount(arguments) ** 2
        case "pprint" | "striptags" | "sum" | "urlize" | "wordwrap":
            return _quadratic(subject, arguments)
        case "odd" | "even" | "divisibleby" if isinstance(subject, str | bytes):  # Their % would format a text.
            return _of_percents(subject, arguments)
    return 0


def cost_of_operator(operator: str, left: Any, right: Any) -> int:
    """Of *, ** and %."""
    if operator == "%":
        return _of_percents(left, [right]) if isinstance(left, str | bytes) else 0
    if isinstance(left, int) and isinstance(right, int):
        return left.bit_length() * max(right, 0) * 64 if operator == "**" and abs(left) > 1 else 0
    items, times = (right, left) if isinstance(left, int) else (left, right)
    return size_of(items) * max(times, 0) if isinstance(times, int) else 0


def _text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _count(items: Any) -> int:
    return len(items) if hasattr(items, "__len__") else 1


def _amount(arguments: list[Any]) -> int:
    """The most that any argument asks for, be it a number or a text to insert."""
    return max((abs(each) if isinstance(each, int) else size_of(each) for each in arguments), default=0)


def _quadratic(subject: Any, arguments: list[Any]) -> int:
    size = size_of(subject)
    return size**2 // 256 + size * (1 + _amount([each for each in arguments if type(each) is not int]))


def _of_percents(subject: Any, arguments: list[Any]) -> int:
    text = _text(subject)
    widths = [width for field in _PERCENT_FIELD.findall(text) for width in field]
    return _ENDLESS if "*" in "".join(widths) else _of_fields(widths, text.count("%"), arguments)


def _of_braces(subject: Any, arguments: list[Any]) -> int:
    if re.search(r"\{[^{}]*+\{", subject.replace("{{", "")):  # A width that comes from an argument.
        return _ENDLESS
    return _of_fields(re.findall(r"\{[^{}:]*+:([^{}]*+)", subject), subject.count("{"), arguments)


def _of_fields(widths: list[str], count: int, arguments: list[Any]) -> int:
    numbers = [number for width in widths for number in re.findall(r"\d+", width)]
    if any(len(number) > 12 for number in numbers):
        return _ENDLESS
    return sum(map(int, numbers)) + count * size_of(arguments)
