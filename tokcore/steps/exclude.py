"""Drops the records whose field is in a file of ids, and refuses to guess about the others."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Annotated, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.blocks import Block
from tokcore.core.columns import step_field
from tokcore.core.counts import ListMatches, NearMiss, Notes, Reject
from tokcore.core.errors import InputError, plural
from tokcore.core.options import Name, Options, option
from tokcore.dataset.manifest import ListUse
from tokcore.steps.id_files import ids_in
from tokcore.steps.step import Apply, BuiltInStep
from tokcore.steps.where import Values, comparable, values_of

# For Arrow, which runs them in linear time.
_ADDRESS = r"""[^\s<>()\[\],;:"/@]+@[^\s<>()\[\],;:"/@?]+"""
_IN_ANY_CASE = rf"^({_ADDRESS}|(?i:[0-9a-f]{{8}}(-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}}|(0x)?[0-9a-f]{{24,}}))$"
_WRAPPED_ADDRESS = rf"^(?:[^<>@]*<({_ADDRESS})>|(?i:mailto:)({_ADDRESS}))$"
_BETWEEN_ADDRESSES = r"""[\s<>()\[\],;:"?]+"""
# What copying an id by hand, or through a spreadsheet, adds or loses.
_TRIMMINGS = r"^[^\pL\pN]*(https?://)?(www\.)?0*|[^\pL\pN]+$|\p{Cf}"


class Excluded(Options, frozen=True, kw_only=True):
    field: Annotated[Name, option("the field with a record's id; a.b is b inside a", "F")] = "id"
    ids: Annotated[Name, option("a file with the ids to drop, one on each line", "FILE", path="always")]
    keep_missing: Annotated[bool, option("keep the records that have no value, which are otherwise rejected")] = False


class _Listed(NamedTuple):
    """The line of each id in the list. Arrow's is_in would hash them all again for each block."""

    exact: dict[str, int]
    loose: dict[str, list[int]]


class Exclude(BuiltInStep[Excluded]):
    name = "exclude"
    options_type = Excluded
    version = "2"
    hides = "records"

    def __init__(self, options: Excluded, folder: str = "") -> None:
        super().__init__(options, folder)
        self.files = {"ids": self.files["ids"]._replace(is_private=True)}
        self.fields = (options.field,)
        self.rare_fields = _other_spellings(options.field) if options.keep_missing else ()
        ids_in(self.files["ids"].read(), options.field, self.files["ids"].path)  # To refuse a bad file before any work.

    def set_up(self, files: Mapping[str, str]) -> Apply:
        found = ids_in(self.files["ids"].read(), self.options.field, self.options.ids)
        keys = _keys(comparable(pa.array([each for _, each in found], pa.large_string())))
        listed = _Listed({}, {})
        for (line, _), key, loose in zip(found, keys.to_pylist(), _loose(keys).to_pylist(), strict=True):
            if key not in listed.exact:
                listed.exact[key] = line
                listed.loose.setdefault(loose or key, []).append(line)
        return partial(self._filter, listed)

    def _filter(self, listed: _Listed, block: Block) -> Block:
        block = self._without_unknown(block)
        values = _with_addresses_inside(values_of(block, self.options.field))
        keys = _keys(values.texts)
        lines = np.fromiter(map(listed.exact.get, keys.to_pylist(), repeat(0)), np.int64, len(keys))
        excluded = values.any(lines > 0)
        loose = _loose(keys).to_pylist()
        is_near = np.fromiter(map(listed.loose.__contains__, loose), bool, len(loose)) & ~excluded[values.rows]
        firsts = {loose[at]: int(values.rows[at]) for at in np.flatnonzero(is_near)[::-1].tolist()}
        name = posixpath.basename(self.options.ids)
        near = [NearMiss(line, name, *block.origin(row)) for key, row in firsts.items() for line in listed.loose[key]]
        matched = tuple(np.unique(lines[lines > 0]).tolist())
        matches = ListMatches(self.options.field, self.files["ids"].sha256, len(listed.exact), matched, tuple(near))
        return self.drop(block, {self.options.field: excluded}).noting(Notes(matches=(matches,)))

    def _without_unknown(self, block: Block) -> Block:
        """Rejects the records that may be listed under an id that cannot be seen. None of them is quoted."""
        field = self.options.field
        missing = values_of(block, field).missing
        if not missing.any():
            return block
        if self.options.keep_missing:
            present = [name for name in self.rare_fields if step_field(name) in block.records.schema.names]
            faults = {
                f"has {name!r} in place of {field!r}": missing & ~values_of(block, name).missing for name in present
            }
            cure = "Rename the field."
        else:
            faults = {f"has no value in the field {field!r}": missing}
            cure = "Check how it spells the field. If such records are nobody's, give the step keep_missing=true."
        found = {row: fault for fault, mask in faults.items() for row in np.flatnonzero(mask).tolist()}
        rejects = []
        for row, fault in found.items():
            path, line = block.origin(row)
            detail = f"the record {fault}, so the step exclude cannot tell whether it is listed. {cure}"
            rejects.append(Reject(line, "missing_field", detail, "", path))
        records = block.records.filter(~np.isin(np.arange(len(missing)), list(found)))
        return replace(block, records=records, trail=block.trail.following(records)).with_rejects(rejects)


def _other_spellings(field: str) -> list[str]:
    parent, dot, last = field.rpartition(".")
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", last).lower().replace("-", "_").split("_")
    titled = [word.capitalize() for word in words]
    camel, capitals = words[:1] + titled[1:], [word.upper() for word in words]
    cases = (words, capitals, titled, camel, titled[:-1] + capitals[-1:], camel[:-1] + capitals[-1:])
    return sorted({parent + dot + joint.join(each) for each in cases for joint in ("", "_", "-")} - {field})


def _keys(texts: pa.Array) -> pa.Array:
    """An e-mail address is the same in any case and under any name, and so is a UUID or a hash in any case."""
    if pc.any(pc.match_substring(texts, "@")).as_py():
        texts = pc.replace_substring_regex(texts, _WRAPPED_ADDRESS, r"\1\2")
    return pc.if_else(pc.match_substring_regex(texts, _IN_ANY_CASE), pc.utf8_lower(texts), texts)


def _loose(keys: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(pc.utf8_lower(keys), _TRIMMINGS, "")


def _with_addresses_inside(values: Values) -> Values:
    """A value such as a mail's To: line also stands for each address in it."""
    mixed = pc.and_(pc.match_substring(values.texts, "@"), pc.match_substring_regex(values.texts, _BETWEEN_ADDRESSES))
    parts = pc.split_pattern_regex(values.texts.filter(mixed), _BETWEEN_ADDRESSES)
    words, rows = pc.utf8_trim(parts.flatten(), "'."), values.rows[np.asarray(mixed)][pc.list_parent_indices(parts)]
    is_address = pc.match_substring_regex(words, f"^{_ADDRESS}$")
    texts = pa.concat_arrays([values.texts, words.filter(is_address)])
    return Values(texts, np.append(values.rows, rows[np.asarray(is_address)]), values.records)


def uses_of_lists(matches: Sequence[ListMatches]) -> list[ListUse]:
    """`matches` are those of the whole dataset. Refuses an id that matched no record, but nearly matched one."""
    for each in matches:
        for miss in each.near:
            more = f" That goes for {plural(len(each.near), 'line')} of the list." * (len(each.near) > 1)
            raise InputError(
                f"{miss.list_name}, line {miss.listed_at}: no record has this id, but the {each.field} at "
                f"{miss.file}, line {miss.line} differs from it only in case, leading zeros or the marks around it."
                f"{more} Write the id as the record does, or take it off the list if that record is somebody else's."
            )
    return [ListUse(each.field, each.listed, len(each.lines)) for each in matches]
