"""The limit on a template's work. It counts steps and characters, never time, so every machine stops alike."""

from collections.abc import ItemsView, KeysView, ValuesView
from typing import Any

from tokcore.core.errors import TokcoreError
from tokcore.encoders.chat.opaque import Opaque, known_part

ITEM = 16  # What one item of a list counts for, where a character counts for 1.
METER = "the meter"  # Its name among a template's variables, which no template can spell.

_WORK, _SIZE = 1 << 26, 1 << 23
_COLLECTIONS = (list, tuple, set, frozenset, KeysView, ValuesView, ItemsView)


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
            size += len(known_part(value))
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
        return known_part(value) if type(self.weigh(value)) is Opaque else str(value)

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
