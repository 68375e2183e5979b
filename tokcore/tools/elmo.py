"""`tokcore elmo`, which replaces a preprocessing script for the One Billion Word benchmark.

One stage selects the lines and numbers them, and a second writes a file for each. The text waits in scratch files
between the two, since a line's number depends on all the lines before it.
"""

import contextlib
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.columns import TEXT
from tokcore.core.errors import DatasetError, InputError, plural
from tokcore.core.ragged import Ragged, cut_bytes
from tokcore.core.stage import Scratch, Stage, Tick
from tokcore.core.units import InputFile, Unit
from tokcore.core.words import count_words
from tokcore.encoders.elmo import BEGIN_WORD, PADDING, WIDTH, ElmoEngine, rows_of
from tokcore.sources.options import ReadOptions
from tokcore.sources.reader import Reading, lines_before, read_unit

_NUMBERED = re.compile(r"(0|[1-9][0-9]*)\.bin")
_WORD_BYTES = 4 * WIDTH
_WORDS_AT_ONCE = 1 << 14


class KeptLines(NamedTuple):
    """The lines that were kept of one block."""

    name: str  # Sorts in the order of the input.
    read: int
    kept: int
    input_bytes: int
    first: int = 0  # The number of its first .bin file.


class WrittenFiles(msgspec.Struct, frozen=True):
    """The record of a run: it wrote 0.bin up to, but not including, this many."""

    files: int = 0
    finished: bool = True
    read: int = 0
    removed: int = 0

    @property
    def dropped(self) -> int:
        return self.read - self.files


_TEXT = Scratch("text", bytes)  # Of one `KeptLines`.
_PARTS = Scratch("parts", list[KeptLines])


def find_shards(folder: str, count: int) -> list[InputFile]:
    shards = []
    for number in range(count):
        name = f"news.en.heldout-{number:05}-of-00050"
        path = f"{storage.absolute(folder)}/{name}"
        if not (found := storage.stat(path)):
            cure = f"Fetch it, or give --file_num {number}" if number else "Give the shards' folder as --file_path"
            raise InputError(f"There is no {path}. {cure}.")
        shards.append(InputFile(name, path, found.size, found.version))
    return shards


def notes_folder(bin_path: str) -> str:
    """Beside `bin_path`, since programs take every entry in there for a sample."""
    parent, name = os.path.split(os.path.realpath(bin_path))
    beside = os.path.join(parent, f".{name}.tokcore")
    return beside if os.access(parent, os.W_OK) or not os.path.isdir(bin_path) else os.path.join(bin_path, ".tokcore")


class Script(msgspec.Struct, frozen=True):
    save_path: str
    bin_path: str
    word_len: int
    notes: str  # tokcore's own folder, with the record and the run's working files.

    @property
    def _record(self) -> str:
        return os.path.join(self.notes, "written.json")

    @property
    def failure_note(self) -> str:
        return self._working("failure.json")

    def _working(self, name: str = "") -> str:
        return os.path.join(self.notes, "work", name)

    def write_scratch(self, name: str, data: bytes) -> None:
        storage.write_file(self._working(name), data)

    def read_scratch(self, name: str) -> bytes:
        return storage.read_bytes(self._working(name))

    def stages(self, units: Sequence[Unit]) -> list[Stage]:
        return [
            Stage("SelectLines", self._select, self._number, partial(zip, units)),
            Stage("WriteBins", self._write_bins, self.finish, lambda: zip(_PARTS.load(self))),
        ]

    def _select(self, unit: Unit, tick: Tick) -> Iterator[KeptLines]:
        """Saves each block's lines of at most `word_len` words."""
        for block in read_unit(unit, Reading(ReadOptions(input_format="text"))):
            if first := block.first_reject:
                fault = "too long" if first.reason == "too_large" else "not UTF-8 text"
                place = f"{first.file}, line {first.line + lines_before(unit)}"
                raise InputError(f"{place}: {fault}. Mend or remove the line.")
            texts = block.records[TEXT]
            kept = texts.filter(count_words(texts, enough=self.word_len + 1) <= self.word_len)
            lines = pc.binary_join_element_wise(kept, pa.scalar("", kept.type), pa.scalar("\n", kept.type))
            name = f"{unit.files[0].name}-{unit.start:015}-{block.position.number:09}"
            _TEXT.save(self, Ragged.from_bytes(lines).values.tobytes(), name)
            yield KeptLines(name, len(texts), len(kept), block.input_bytes)

    def _number(self, found: Iterable[KeptLines]) -> None:
        """Writes `save_path`, and settles each part's first number. Nothing of the user's has changed before this."""
        parts, total = [], 0
        for part in sorted(set(found)):
            parts.append(part._replace(first=total))
            total += part.kept
        stale = self._stale_files(total)
        with storage.Draft(f"{self.save_path}.{os.getpid()}.tmp") as draft:
            for part in parts:
                draft.write(_TEXT.load(self, part.name))
            draft.keep(self.save_path)
        for path in stale:
            storage.remove(path)
        with storage.explained("write", self.bin_path):
            os.makedirs(self.bin_path, exist_ok=True)
        self._note(WrittenFiles(total, False, sum(part.read for part in parts), len(stale)))
        _PARTS.save(self, parts)

    def _write_bins(self, part: KeptLines, tick: Tick) -> None:
        data = _TEXT.load(self, part.name)
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
        lines = cut_bytes(data, np.append(0, ends + 1)[:-1], ends).view(pa.large_string())
        step = max(1, _WORDS_AT_ONCE // self.word_len)
        for start in range(0, len(lines), step):
            samples = self._encode(lines.slice(start, step))
            with storage.explained("write", self.bin_path):
                for number, sample in enumerate(samples, part.first + start):
                    with open(f"{self.bin_path}/{number}.bin", "wb") as file:
                        file.write(sample.data)
            tick(0)
        tick(part.input_bytes)

    def _encode(self, lines: pa.Array) -> np.ndarray:
        words = ElmoEngine().encode_bare(lines)
        samples = np.full((len(lines), self.word_len, WIDTH), PADDING, "<i4")
        samples[np.arange(self.word_len) < words.lengths[:, None]] = words.values
        samples[words.lengths == 0, 0] = rows_of([""])
        return samples

    def finish(self, _: object) -> None:
        self._note(msgspec.structs.replace(self.written(), finished=True))
        self.clear_work()

    def clear_work(self) -> None:
        shutil.rmtree(self._working(), ignore_errors=True)

    def written(self) -> WrittenFiles:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return msgspec.json.decode(storage.read_bytes(self._record), type=WrittenFiles)
        return WrittenFiles()

    def _note(self, written: WrittenFiles) -> None:
        storage.write_file(self._record, msgspec.json.encode(written))

    def _stale_files(self, total: int) -> list[str]:
        """Those of an earlier run that this one will not replace. Refuses if a file of another's is in the way."""
        earlier = self.written()
        ended = os.stat(self._record).st_mtime_ns if earlier.files and earlier.finished else None
        stale, foreign = [], []
        for name in os.listdir(self.bin_path) if os.path.isdir(self.bin_path) else ():
            if match := _NUMBERED.fullmatch(name):
                number, path = int(match[1]), os.path.join(self.bin_path, name)
                found = os.lstat(path)
                is_ours = number < earlier.files and (ended is None or found.st_mtime_ns <= ended)
                # The original script's files are written over, as it would itself, but never deleted.
                if not stat.S_ISREG(found.st_mode) or not (is_ours or (number < total and _holds_words(path))):
                    foreign.append(number)
                elif number >= total:
                    stale.append(path)
        if foreign:
            raise DatasetError(
                f"{self.bin_path} holds {plural(len(foreign), 'numbered file')} that tokcore did not write, such as "
                f"{min(foreign)}.bin. They would pass for this run's. Move them away, or give another --bin_path."
            )
        return stale


def _holds_words(path: str) -> bool:
    first_id = BEGIN_WORD.to_bytes(4, "little")
    return os.path.getsize(path) % _WORD_BYTES == 0 and storage.read_bytes(path, 0, 4) == first_id
