"""What steps report beside their counts. It rides on blocks, and ends in each unit's receipt."""

from collections.abc import Iterable
from typing import Literal

import msgspec


class Read(msgspec.Struct, frozen=True, order=True, array_like=True):
    """Something outside its arguments that a user's step depends on. `steps/function/watching.py` has the kinds."""

    step: str
    kind: Literal["watched", "named", "file", "glob", "variable", "wrote", "unknown"]
    name: str = ""
    state: str = ""  # A hash, or empty if there is no such thing.


class NearMiss(msgspec.Struct, frozen=True, order=True):
    """A record whose id is nearly one in a list."""

    listed_at: int  # The line in the list.
    list_name: str
    file: str
    line: int


class Matches(msgspec.Struct, frozen=True, omit_defaults=True):
    """Which ids of a list were found. It holds their lines in the list, and never the ids."""

    field: str
    sha256: str
    listed: int
    lines: tuple[int, ...] = ()
    near: tuple[NearMiss, ...] = ()


class Notes(msgspec.Struct, frozen=True, omit_defaults=True):
    reads: tuple[Read, ...] = ()
    matches: tuple[Matches, ...] = ()

    @classmethod
    def joined(cls, notes: Iterable["Notes"]) -> "Notes":
        """Sorted and without repeats, so that it does not show how the records were cut into blocks."""
        reads, by_list = set[Read](), dict[tuple[str, str, int], list[Matches]]()
        for each in notes:
            reads.update(each.reads)
            for found in each.matches:
                by_list.setdefault((found.field, found.sha256, found.listed), []).append(found)
        matches = []
        for key, parts in sorted(by_list.items()):
            lines = {line for part in parts for line in part.lines}
            misses = sorted((miss for part in parts for miss in part.near), reverse=True)
            first = {miss.listed_at: miss for miss in misses if miss.listed_at not in lines}
            matches.append(Matches(*key, tuple(sorted(lines)), tuple(sorted(first.values()))))
        # msgspec leaves a default out of JSON only if it is that very object.
        return cls(tuple(sorted(reads)), tuple(matches)) if reads or matches else NO_NOTES

    def after_lines(self, lines: int) -> "Notes":
        """With true line numbers, given how many lines come before the unit."""
        change = msgspec.structs.replace
        matches = (change(m, near=tuple(change(n, line=n.line + lines) for n in m.near)) for m in self.matches)
        return change(self, matches=tuple(matches))


NO_NOTES = Notes()
