"""Finds the pairs, and the labelled completions, that contradict each other, and how often the longer side wins.

Each such record has one number in its shard's sidecar. From the top, it holds 61 bits of a hash of what was judged, a
bit for the verdict, and two bits for which side is the longer. The published shards alone thus give the figures for the
whole dataset, whichever runs wrote them.
"""

import contextlib
import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.blocks import Block
from tokcore.core.columns import LABEL, VERDICT
from tokcore.core.counts import Verdicts
from tokcore.dataset.manifest import Manifest, reader_of
from tokcore.shards.folder import Folder, Shard

EQUAL_SIDES = "equal_sides"
_CHOSEN_IS_LONGER, _REJECTED_IS_LONGER = 1, 2
_IN_MEMORY = 4 << 20  # Records. More are spread over temporary files.


def with_verdicts(block: Block, parts: Sequence[pa.Array], lengths: Sequence[np.ndarray]) -> Block:
    """`parts` has the bytes of each record's prompt and sides. A single side is judged by the record's label."""
    prompt, *sides = (each.cast(pa.large_binary()) for each in parts)
    if len(sides) == 1:
        verdicts, longer = block.records[LABEL], np.zeros(len(prompt), np.int64)
    else:
        verdicts = pc.less(*sides)
        sides = [pc.if_else(verdicts, *sides), pc.if_else(verdicts, *reversed(sides))]
        longer = np.select([lengths[1] > lengths[2], lengths[1] < lengths[2]], [_CHOSEN_IS_LONGER, _REJECTED_IS_LONGER])
    sizes = (pc.binary_length(each).cast(pa.large_string()).cast(pa.large_binary()) for each in (prompt, sides[0]))
    judged = pc.binary_join_element_wise(*sizes, prompt, *sides, pa.scalar(b":", pa.large_binary()))
    hashes = np.frombuffer(b"".join([hashlib.sha256(each).digest() for each in judged.to_pylist()]), "<i8")[::4]
    numbers = hashes << 3 | verdicts.to_numpy(zero_copy_only=False).astype(np.int64) << 2 | longer
    return replace(block, records=block.records.append_column(VERDICT, pa.array(numbers, pa.int64())))


def verdicts_in(folder: Folder, manifest: Manifest) -> Verdicts | None:
    """None unless the records are pairs or labelled completions."""
    if not manifest.schema or len(manifest.schema.parts) < 2:
        return None

    def read(shard: Shard) -> np.ndarray:
        return reader_of(folder, manifest, shard).read(0, shard.records, [VERDICT])[VERDICT].to_numpy()

    longer, contradicted = np.zeros(4, np.int64), 0
    for numbers in _by_hash(storage.for_each(folder.root, read, manifest.shards), manifest.counts.written):
        longer += np.bincount(numbers & 3, minlength=4)
        judged, records = np.unique(numbers >> 2, return_counts=True)
        has_opposite = np.flatnonzero(judged[:-1] >> 1 == judged[1:] >> 1)
        contradicted += int(records[has_opposite].sum() + records[has_opposite + 1].sum())
    return Verdicts(contradicted, int(longer[_CHOSEN_IS_LONGER]), int(longer[_REJECTED_IS_LONGER]))


def _by_hash(batches: Iterator[np.ndarray], total: int) -> Iterator[np.ndarray]:
    """The same numbers in groups that fit in memory. Those with one hash are in one group."""
    if total <= _IN_MEMORY:
        yield np.concatenate(list(batches))
        return
    with contextlib.ExitStack() as stack, storage.explained("write", "a temporary file"):
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(-(-total // _IN_MEMORY))]
        for numbers in batches:
            groups = (numbers >> 3) % len(files)
            edges = np.cumsum(np.bincount(groups, minlength=len(files)))[:-1]
            for file, some in zip(files, np.split(numbers[np.argsort(groups)], edges), strict=True):
                file.write(some.data)
        for file in files:
            file.seek(0)
            yield np.frombuffer(file.read(), np.int64)
