"""The step `exclude`, which drops the records whose field is in a file of ids.

A listed record must never slip through, so whatever is in doubt is refused: a line that may be several ids, a record
that has no id, and an id that nearly matches. No message quotes an id, since messages end up in logs.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.blocks import Block
from tokcore.core.columns import LINE, SOURCE, step_field
from tokcore.core.counts import ListMatches, NearMiss, Notes, Reject
from tokcore.core.errors import InputError, UsageError, plural
from tokcore.core.options import Name, Options, option
from tokcore.core.stage import encode_rows
from tokcore.dataset.id_lists import SEEN, IdList, id_hashes, read_lists
from tokcore.dataset.manifest import ListUse
from tokcore.shards.folder import Folder
from tokcore.sources.side_files import cells_under, lines_in, table_with
from tokcore.steps.step import Apply, BuiltInStep, Step
from tokcore.steps.where import BLANKS, Values, comparable, values_of

# Patterns for the file of ids.
_DELIMITERS = "\t;,|"
_PADDING = BLANKS.replace("\t", "")  # A tab beside a name is an empty cell.
_HEADER_WITHIN_LINES = 10
_COMMENT = re.compile(r"#(\s|$)")
_QUOTED = re.compile(r"""=?"((?:[^"]|"")*+)"|'([^']*+)'|“([^”]*+)”""")
_JSON = re.compile(r'\s*+(\[\s*+["\d{\]]|\{\s*+")')
_REWRITTEN = re.compile(r"\d([.,]\d+)?E\+\d+|\d{1,3}(,\d{3})+")  # As a spreadsheet shows a long number.
# A bullet, a number before an item, YAML's own lines, a key with or without a value, or a list in brackets.
_MARKUP = re.compile(r"[-*+]\s.*|[•–—·].*|-\S+@\S+|\d{1,4}[.)]\s.*|---|[\w-]+:(\s.*)?|\[.*\]")
_NAME_AND_ADDRESS = re.compile(r"[^<>@]*<[^<>\s]+>")
_ONE_WORD = re.compile(r"[^\s=]+")  # Excel's `sep=;` is none.

# Patterns for matching. Arrow runs them, in linear time.
_ADDRESS = r"""[^\s<>()\[\],;:"/@]+@[^\s<>()\[\],;:"/@?]+"""
_IN_ANY_CASE = rf"^({_ADDRESS}|(?i:[0-9a-f]{{8}}(-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}}|(0x)?[0-9a-f]{{24,}}))$"
_WRAPPED_ADDRESS = rf"^(?:[^<>@]*<({_ADDRESS})>|(?i:mailto:)({_ADDRESS}))$"
_BETWEEN_ADDRESSES = r"""[\s<>()\[\],;:"?]+"""
# What copying an id by hand, or through a spreadsheet, adds or loses.
_TRIMMINGS = r"^[^\pL\pN]*(https?://)?(www\.)?0*|[^\pL\pN]+$|\p{Cf}"
_ROUNDED = r"^-?[0-9](\.[0-9]+[eE]\+?|[eE]\+)[0-9]+$"  # A long id that pandas has made a float, losing digits.
_DOMAIN = r"^\*?\.?([\pL\pN_-]+\.)+\pL[\pL\pN-]+\.?$"
_URL = r"^((?i:https?)://|([\pL\pN-]+\.)+\pL{2,}/.)"


class ExcludeOptions(Options, frozen=True, kw_only=True):
    field: Annotated[Name, option("the field with a record's id; a.b is b inside a", "F")] = "id"
    ids: Annotated[Name, option("a file with the ids to drop, one on each line", "FILE", path="always")]
    keep_missing: Annotated[bool, option("keep the records that have no value, which are otherwise rejected")] = False


class _Listed(NamedTuple):
    """These are dicts, because Arrow's is_in would hash all the ids again for each block."""

    exact: dict[str, int]  # The list's lines, by id.
    loose: dict[str, list[str]]  # Its ids, by their loose form.
    first_domain: int  # The first line that looks like a domain, or 0.


class Exclude(BuiltInStep[ExcludeOptions]):
    name = "exclude"
    options_type = ExcludeOptions
    version = "2"
    hides = "records"

    def __init__(self, options: ExcludeOptions, folder: str = "") -> None:
        super().__init__(options, folder)
        self.files = {"ids": self.files["ids"]._replace(is_private=True)}
        self.fields = (options.field,)
        self.rare_fields = _other_spellings(options.field) if options.keep_missing else ()
        ids_in(self.files["ids"].read(), options.field, self.files["ids"].path)  # To refuse a bad file before any work.

    def set_up(self, files: Mapping[str, str]) -> Apply:
        return partial(self._filter, self._listed())

    def _listed(self) -> _Listed:
        found = ids_in(self.files["ids"].read(), self.options.field, self.options.ids)
        keys = _keys(comparable(pa.array([each for _, each in found], pa.large_string())))
        domain = pc.index(pc.match_substring_regex(keys, _DOMAIN), True).as_py()
        listed = _Listed({}, {}, found[domain][0] if domain >= 0 else 0)
        for (line, _), key, loose in zip(found, keys.to_pylist(), _loose(keys).to_pylist(), strict=True):
            if key not in listed.exact:
                listed.exact[key] = line
                listed.loose.setdefault(loose or key, []).append(key)
        return listed

    def id_list(self) -> IdList:
        listed, field = self._listed(), self.options.field
        forms = {key: form for form, keys in listed.loose.items() for key in keys}
        hashes = np.sort(id_hashes(field, forms, forms.values())).astype("<u8")
        return IdList(field, self.files["ids"].sha256, hashes.tobytes(), bool(listed.first_domain))

    def _filter(self, listed: _Listed, block: Block) -> Block:
        block = self._without_unknown(block)
        field, path, name = self.options.field, self.options.ids, posixpath.basename(self.options.ids)
        values = _with_addresses_inside(values_of(block, field))
        has_urls = 2 * pc.match_substring_regex(values.texts, _URL).true_count > len(values.texts)
        if listed.first_domain and has_urls:
            raise InputError(
                f"{name}, line {listed.first_domain}: this is a domain, but the field {field!r} has URLs, and exclude "
                "drops only values that equal an id. "
                f"To drop a domain's pages, give --step 'blocklist domains={path} field={field}'."
            )
        texts = _keys(values.texts)
        keys, loose = texts.to_pylist(), _loose(texts).to_pylist()
        is_listed = np.fromiter(map(listed.exact.__contains__, keys), bool, len(keys))
        excluded = values.any(is_listed)
        is_near = np.fromiter(map(listed.loose.__contains__, loose), bool, len(loose)) & ~excluded[values.rows]
        firsts = {loose[at]: int(values.rows[at]) for at in np.flatnonzero(is_near)[::-1].tolist()}
        near = [
            NearMiss(listed.exact[key], name, *block.origin(row), int(id_hashes(field, [key], [form])[0]))
            for form, row in firsts.items()
            for key in listed.loose[form]
        ]
        step, hashes = len(block.notes.matches), id_hashes(field, keys, loose)
        seen = _seen(block, step, values.rows[~is_listed], hashes[~is_listed])
        matches = ListMatches(step, tuple(np.unique(hashes[is_listed]).tolist()), tuple(near), has_urls, seen)
        return self.drop(block, {field: excluded}).noting(Notes(matches=(matches,)))

    def _without_unknown(self, block: Block) -> Block:
        """Rejects the records whose id is not known, since they may be a listed person's. None of them is quoted."""
        field = self.options.field
        values = values_of(block, field)
        missing, is_rounded = values.missing, values.any(pc.match_substring_regex(values.texts, _ROUNDED))
        faults = [(is_rounded, f"has a floating-point number as its {field}", "Store ids as integers or strings.")]
        if not self.options.keep_missing:
            cure = "Check how it spells the field. If such records are nobody's, give the step keep_missing=true."
            faults.append((missing, f"has no value in the field {field!r}", cure))
        for name in self.rare_fields if missing.any() else ():
            if step_field(name) in block.records.schema.names:
                is_misspelt = missing & ~values_of(block, name).missing
                faults.append((is_misspelt, f"has {name!r} in place of {field!r}", "Rename the field."))
        rejects = {}
        for mask, fault, cure in faults:
            detail = f"the record {fault}, so the step exclude cannot tell whether it is listed. {cure}"
            for row in np.flatnonzero(mask).tolist():
                path, line = block.origin(row)
                rejects[row] = Reject(line, "missing_field", detail, "", path)
        return block.rejecting(rejects)


def _seen(block: Block, step: int, rows: np.ndarray, hashes: np.ndarray) -> bytes:
    if not len(rows):
        return b""
    sources, lines = block.records[SOURCE].take(rows).cast(pa.string()), block.records[LINE].take(rows)
    seen = pa.record_batch([np.full(len(rows), step, np.int32), sources, lines, hashes], schema=SEEN)
    return encode_rows(seen).to_pybytes()


def id_lists_of(steps: Sequence[Step], folder: Folder) -> list[IdList]:
    """A list that the dataset in `folder` has already is not hashed again."""
    own = [step for step in steps if isinstance(step, Exclude)]
    known = {(each.field, each.sha256): each for each in read_lists(folder)} if own else {}
    return [known.get((step.options.field, step.files["ids"].sha256)) or step.id_list() for step in own]


def uses_of_lists(listed: Sequence[tuple[str, int]], matches: Sequence[ListMatches]) -> list[ListUse]:
    """Refuses an id that matched no record, but nearly matched one.

    `listed` has each step's field and number of ids, and `matches` are those of the whole dataset.
    """
    for each in matches:
        if each.near:
            field, miss = listed[each.step][0], each.near[0]
            more = f" That goes for {plural(len(each.near), 'line')} of the list." if len(each.near) > 1 else ""
            raise InputError(
                f"{miss.list_name}, line {miss.listed_at}: no record has this id, but the {field} at "
                f"{miss.file}, line {miss.line} differs from it only in case, leading zeros or the marks around it."
                f"{more} Write the id as the record does, or take it off the list if that record is somebody else's."
            )
    return [ListUse(*listed[each.step], len(each.ids)) for each in matches]


# Matching.


def _other_spellings(field: str) -> list[str]:
    """For author_id, these are authorId, AUTHOR_ID, Author-ID and so on."""
    parent, dot, last = field.rpartition(".")
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", last).lower().replace("-", "_").split("_")
    titled = [word.capitalize() for word in words]
    camel, capitals = words[:1] + titled[1:], [word.upper() for word in words]
    cases = (words, capitals, titled, camel, titled[:-1] + capitals[-1:], camel[:-1] + capitals[-1:])
    return sorted({parent + dot + joint.join(each) for each in cases for joint in ("", "_", "-")} - {field})


def _keys(texts: pa.Array) -> pa.Array:
    """An e-mail address is the same in any case and under any name, and so is a UUID or a hash in any case."""
    if pc.any(pc.match_substring(texts, ".00")).as_py():  # A column of decimals gives 7 as 7.00.
        texts = pc.replace_substring_regex(texts, r"^(-?[0-9]+)\.0+$", r"\1")
    if pc.any(pc.match_substring(texts, "@")).as_py():
        texts = pc.replace_substring_regex(texts, _WRAPPED_ADDRESS, r"\1\2")
    return pc.if_else(pc.match_substring_regex(texts, _IN_ANY_CASE), pc.utf8_lower(texts), texts)


def _loose(keys: pa.Array) -> pa.Array:
    """Ids that are equal in this form, and differ as keys, nearly match."""
    return pc.replace_substring_regex(pc.utf8_lower(keys), _TRIMMINGS, "")


def _with_addresses_inside(values: Values) -> Values:
    """A value such as a mail's To: line also stands for each address in it."""
    mixed = pc.and_(pc.match_substring(values.texts, "@"), pc.match_substring_regex(values.texts, _BETWEEN_ADDRESSES))
    parts = pc.split_pattern_regex(values.texts.filter(mixed), _BETWEEN_ADDRESSES)
    words, rows = pc.utf8_trim(parts.flatten(), "'."), values.rows[np.asarray(mixed)][pc.list_parent_indices(parts)]
    is_address = pc.match_substring_regex(words, f"^{_ADDRESS}$")
    texts = pa.concat_arrays([values.texts, words.filter(is_address)])
    return Values(texts, np.append(values.rows, rows[np.asarray(is_address)]), values.records)


# The file of ids.


def ids_in(data: bytes, field: str, shown: str) -> list[tuple[int, str]]:
    """Each id with its line. The file has one id on each line, or is a table with a column named as the field."""
    lines = lines_in(data, shown)
    if not any(map(str.strip, lines)):
        raise UsageError(f"{shown} is empty. If there is nothing to exclude yet, give it the one line {field}.")
    if _JSON.match("".join(lines)):
        raise UsageError(f"{shown} is JSON. Give a text file with one id on each line.")
    ids = []
    for number, each in _entries(lines, field, shown):
        if _REWRITTEN.fullmatch(each := each.strip(BLANKS)):
            raise UsageError(
                f"{shown}, line {number}: a spreadsheet has rewritten this id. Format its column as text, enter "
                "the ids again, and save the file."
            )
        if each:
            ids.append((number, each))
    return ids


def _entries(lines: list[str], field: str, shown: str) -> Iterator[tuple[int, str]]:
    names = [field.casefold(), field.rpartition(".")[2].casefold()]
    uncommented = ["\n" if _COMMENT.match(line) else line for line in lines]
    first_lines = uncommented[:_HEADER_WITHIN_LINES]
    # A line that has the field's name alone is the header of one column.
    bare = [line.strip(_PADDING + '"').casefold() for line in first_lines]
    header = next((number for number, line in enumerate(bare, 1) if line in names), None)
    if table := table_with(names, first_lines[:header]):
        _require_title(first_lines[: table.skipped_lines - 1], shown)
        yield from _ids_in_column(list(cells_under(names, table, lines, shown)), lines, field, shown)
        return
    for number, line in enumerate(uncommented, 1):
        if number != header:
            # With a header there is no doubt that a line is one id, so it may have a delimiter.
            yield number, _id_on(line if header else _one_id(line, number, field, shown), number, shown)


def _require_title(above_header: list[str], shown: str) -> None:
    """A single word counts as a title only if a blank line sets it off, and it has no digit and no @."""
    lines = [line.strip(BLANKS + _DELIMITERS) for line in above_header]
    for number, line in enumerate(lines, 1):
        is_set_off = lines[number : number + 1] == [""]
        if _ONE_WORD.fullmatch(line) and (not is_set_off or re.search(r"[@\d]", line)):
            raise UsageError(
                f"{shown}, line {number}: is this an id, or the table's title? Move it below the header, or delete it."
            )


def _ids_in_column(
    cells: list[tuple[int, str | None]], lines: list[str], field: str, shown: str
) -> list[tuple[int, str]]:
    ids = [(number, _unquoted(cell or "")) for number, cell in cells]
    if ids and not any(each for _, each in ids):
        raise UsageError(f"{shown} has rows, but its column {field} is empty. Fill in the ids.")
    for number, cell in cells:
        if cell is None and not _COMMENT.match(lines[number - 1]):
            raise UsageError(
                f"{shown}, line {number}: the row ends before the column {field}. Put its id in that column, "
                "or delete the row."
            )
    return ids


def _one_id(line: str, number: int, field: str, shown: str) -> str:
    """The line without the empty cells that a spreadsheet adds. Refuses it if it may hold more than an id."""
    line = line.strip(BLANKS + _DELIMITERS)
    if not _QUOTED.fullmatch(line) and (re.search(r"[\t;,|]|\s(#|//\s)", line) or _seems_several(line)):
        raise UsageError(
            f"{shown}, line {number}: is this one id, or several cells? Put one id on each line, in double "
            f"quotes if it has a delimiter or a space, or begin the file with a header that names {field}."
        )
    return line


def _seems_several(line: str) -> bool:
    """Words with spaces between them may be a name, but not if one is an address or has a digit."""
    is_spaced = len(line.split()) > 1 and not _NAME_AND_ADDRESS.fullmatch(line) and not _MARKUP.fullmatch(line)
    return is_spaced and re.search(r"[@\d]", line) is not None


def _id_on(line: str, number: int, shown: str) -> str:
    if _MARKUP.fullmatch(line.strip(BLANKS)):
        raise UsageError(
            f"{shown}, line {number}: this looks like YAML or a bulleted list. Put one bare id on each line, or put "
            "the id in double quotes if the marks are part of it."
        )
    return _unquoted(line)


def _unquoted(cell: str) -> str:
    quoted = _QUOTED.fullmatch(cell.strip(BLANKS))
    return quoted[quoted.lastindex or 0].replace('""', '"') if quoted else cell
