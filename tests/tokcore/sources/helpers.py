"""Reads files through tokcore.sources alone, with no pipeline."""

from dataclasses import dataclass
from itertools import pairwise

import pytest
from msgspec.structs import replace

from tokcore.core.errors import InputError
from tokcore.core.units import Unit
from tokcore.sources.files import find_files
from tokcore.sources.options import ReadOptions
from tokcore.sources.reader import lines_before, plan_reading, read_unit, settle_crawl


@dataclass
class Read:
    records: list
    rejects: list
    faults: list  # (true line, reason)
    types: dict
    repaired: int

    def __getitem__(self, column):
        return [record[column] for record in self.records]

    @property
    def texts(self):
        return self["_text"]

    @property
    def numbered(self):
        return [(record["_line"], record["_text"]) for record in self.records]


def read(path, cuts=(), block_bytes=1 << 20, recorded=None, step_fields=(), **options):
    """`cuts` are where one unit ends and the next begins. Line numbers are made true as the commit makes them."""
    files = find_files([str(path)]).files
    reading = replace(
        plan_reading(files, settle_crawl(files, ReadOptions(**options)), recorded or {}), step_fields=step_fields
    )
    result = Read([], [], [], reading.field_types, 0)
    for file in files:
        before = 0
        edges = [0, *sorted({cut for cut in cuts if 0 < cut < file.size}), file.size]
        for start, end in pairwise(edges):
            unit = Unit((file,), start, end)
            blocks = list(read_unit(unit, reading, block_bytes))
            assert [(block.position.number, block.position.is_last) for block in blocks] == [
                (i, b is blocks[-1]) for i, b in enumerate(blocks)
            ]
            assert sum(block.input_bytes for block in blocks) == unit.size
            for block in blocks:
                block.records.validate(full=True)
                assert block.records.drop_columns("_source").schema == reading.schema
                assert (
                    block.counts.read == len(block.records) + block.counts.total_rejected + block.counts.total_dropped
                )
                assert not block.rejects or lines_before(unit) == before
                result.records += [row | {"_line": row["_line"] + before} for row in block.records.to_pylist()]
                result.rejects += block.rejects
                result.faults += [(each.line + before, each.reason) for each in block.rejects]
                result.repaired += block.counts.repaired
            before += sum(block.position.lines for block in blocks)
    result.faults.sort()
    return result


def refusal(path, **options):
    """The message with which a file is refused. It must name the file."""
    with pytest.raises(InputError) as caught:
        read(path, **options)
    assert str(path) in str(caught.value)
    return str(caught.value)
