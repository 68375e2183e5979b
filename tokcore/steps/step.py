"""What a step provides, what it is given, and what the manifest records of it."""

import hashlib
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar, Generic, Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from tokcore import storage
from tokcore.core.blocks import Block
from tokcore.core.columns import is_within, step_field
from tokcore.core.errors import InputError, StepError, UsageError, cause_of
from tokcore.core.options import Group, Options, describe_change, flatten, options_of, that_are_set
from tokcore.shards.folder import WORK, Folder, own_path
from tokcore.shards.trainer_columns import as_values
from tokcore.sources.fields import reach
from tokcore.sources.reader import lines_before
from tokcore.sources.values import values_of_any
from tokcore.steps.added_fields import Misfit, column_of, declaration_of

Apply = Callable[[Block], Block]


class StepFile(NamedTuple):
    """A file that a step reads, such as a word list or a model, and its way to the workers."""

    path: str
    sha256: str
    is_private: bool = False  # Then its copy in the output is encrypted, since a failed run leaves that there.
    key: bytes = b""  # Of such a copy. It travels with the job, and is never stored.

    @classmethod
    def at(cls, given: str, folder: str) -> "StepFile":
        path = storage.absolute(given if "://" in given else os.path.join(folder, os.path.expanduser(given)))
        if not storage.stat(path):
            raise UsageError(f"There is no file {path}. Check the path.")
        return cls(path, storage.sha256_of(path))

    @property
    def _name(self) -> str:
        return re.sub(r"[^\w.-]", "_", posixpath.basename(self.path), flags=re.ASCII)

    def stored_in(self, folder: Folder) -> "StepFile":
        """A copy among the run's working files, where every worker can read it. The commit sweeps it."""
        if self.is_private:
            key = os.urandom(32)
            # Under a name of its own, since two steps may share a file but not a key.
            target = f"{own_path(f'{WORK}/step', uuid.uuid4().hex)}/private"
            folder.write(target, _xor(self.read(), key))
            return StepFile(folder.at(target), self.sha256, True, key)
        target = f"{own_path(f'{WORK}/step', self.sha256)}/{self._name}"
        with folder.draft() as draft, storage.open_read(self.path) as file:
            shutil.copyfileobj(file, draft, 1 << 20)
            if draft.sha256 != self.sha256:
                raise self._changed()
            draft.keep(folder.at(target))
        return StepFile(folder.at(target), self.sha256)

    def read(self) -> bytes:
        data = storage.read_bytes(self.path)
        data = _xor(data, self.key) if self.key else data
        if hashlib.sha256(data).hexdigest() != self.sha256:
            raise self._changed()
        return data

    def _changed(self) -> InputError:
        return InputError(f"{self.path} changed while it was read. Run again once it is complete.")

    def on_disk(self, scratch: str) -> str:
        """Its own path if that is local, and otherwise that of a copy in the folder `scratch`."""
        if not storage.is_remote(self.path):
            return self.path
        target = os.path.join(scratch, f"{self.sha256[:12]}-{self._name}")
        with storage.explained("read", self.path):
            storage.filesystem(self.path).get_file(self.path, target)
        return target


def _xor(data: bytes, key: bytes) -> bytes:
    """SHAKE-256 of a key that is used once is a stream cipher, and the standard library has no other."""
    stream = hashlib.shake_256(key).digest(len(data))
    return (np.frombuffer(data, np.uint8) ^ np.frombuffer(stream, np.uint8)).tobytes()


class StepRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that decides what a step does. It is part of the dataset's definition."""

    use: str
    options: dict[str, Any] = {}
    fields: tuple[str, ...] = ()
    code: str = ""  # The SHA-256 of a user's code, or a built-in step's version.
    files: dict[str, str] = {}  # Each one's SHA-256, by the option that names it.
    adds: dict[str, str] = {}


class Step:
    """A step pickles small, since it travels to every worker. `set_up` loads what is large."""

    use: str  # What messages and the manifest call it.
    name: str  # What its drops are counted under, unless it gives a reason.
    version = ""  # It must change whenever the same options could give another result.
    settings: Mapping[str, Any] = {}  # Its options, but for the files, as JSON would hold them.
    fields: Sequence[str] = ()  # The fields that it needs: the input's, or those that an earlier step adds.
    rare_fields: Sequence[str] = ()  # More that it looks at, and that no record need have.
    adds: Mapping[str, str] = {}  # The type of each field that it adds with `Block.with_field`, such as "float".
    # How `run/field_trial.py` may change `adds`: it finds them by a trial, or renames those that clash.
    settling: Literal["trial", "free_names"] | None = None
    can_restart = True
    files: Mapping[str, StepFile] = {}  # By option. Their content counts in the definition, and they travel.
    extras: Sequence[str] = ()  # Those of tokcore's that it needs. A cluster's workers get them too.
    holds_gil = False  # If so, a local run prefers processes to threads.
    # Whether what it rewrites is rewritten in a record's other strings too. With None, `execution.py` finds that out.
    reach: Literal["text", "all"] | None = "text"
    may_rewrite = False  # Whether it may be a mask even in a block in which it has given no text back.

    def apply(self, block: Block) -> Block:
        """Several threads call it at once. A step that must load something first overrides `set_up` instead."""
        raise NotImplementedError

    def set_up(self, files: Mapping[str, str]) -> Apply:
        """Called once in each process, with a local path for each file. The result takes the place of `apply`."""
        return self.apply

    def restart(self) -> None:
        """If it `can_restart`, it forgets whatever it remembers of the records that it was given."""

    @property
    def record(self) -> StepRecord:
        files = {name: file.sha256 for name, file in self.files.items()}
        return StepRecord(self.use, dict(self.settings), tuple(self.fields), self.version, files, dict(self.adds))


class BuiltInStep(Step, Generic[Group]):
    """A step of tokcore's own. An option with `path="always"` names one of its files."""

    options_type: ClassVar[type[Options]]
    hides: ClassVar[Literal["nothing", "text", "records"]] = "nothing"  # What no log or report may then show.

    def __init__(self, options: Group, folder: str = "") -> None:
        self.use, self.options = self.name, options
        declared, values = list(options_of(self.options_type)), flatten(options)
        paths = {each.name: values[each.name] for each in declared if each.path}
        self.files = {name: StepFile.at(path, folder) for name, path in paths.items() if path}
        # An option that is on by default must be recorded when it is off.
        recorded = {*that_are_set(values), *(each.name for each in declared if each.default)} - self.files.keys()
        self.settings = {name: value for name, value in values.items() if name in recorded}

    def drop(self, block: Block, faults: Mapping[str, Any]) -> Block:
        """Drops each record under the first rule that it breaks, with the reason STEP:RULE."""
        return block.drop({f"{self.name}:{rule}": fault for rule, fault in faults.items()})


def typed_field(block: Block, name: str) -> pa.Array | None:
    """A field that is stored with the records, or a part of one, as it is when an earlier step has added it.

    None for a field that was read for the steps alone. That has no one type, so use `field_values`.
    """
    names = block.records.schema.names
    if step_field(name) in names:
        return None
    field = max((each for each in names if is_within(name, each)), key=len)
    return reach(block.records[field], name.removeprefix(field).split(".")[1:])[0]


def field_values(block: Block, name: str) -> list[Any]:
    """Each record's value for one of a step's `fields`, as Python's own types."""
    typed = typed_field(block, name)
    return values_of_any(block.records[step_field(name)]) if typed is None else as_values(typed)


def field_column(step: Step, block: Block, name: str, values: pa.Array | Sequence[Any], kind: str) -> pa.Array:
    """The values that a step has given for one of the block's fields, in that field's type."""
    try:
        return column_of(values, kind)
    except Misfit as misfit:
        gave = f"{place_of(block, misfit.row)}: the step {step.use} gave {misfit.found} for the field {name!r}"
        if name not in step.adds:
            raise StepError(f"{gave}. Give a number, a string, True, False, None, or a list or dict of them.") from None
        cure = "Give it one type, with None for no value"
        if kind == "int" and misfit.found == "float" and not isinstance(step, BuiltInStep):
            cure = (
                f"Give the step {declaration_of({**step.adds, name: 'float'})}, and --overwrite if a dataset is there"
            )
        raise StepError(f"{gave}, whose type is {kind}. {cure}.") from None


def place_of(block: Block, row: int) -> str:
    """A record's file and line. It may read the file, so it is for error messages only."""
    path, line = block.origin(row)
    return f"{path}, line {line + (lines_before(block.unit) if block.unit else 0)}"


def step_differences(old: Sequence[StepRecord], new: Sequence[StepRecord]) -> list[str]:
    before, now = (", ".join(each.use for each in records) or "none" for records in (old, new))
    if before != now:
        return [f"the steps were {before}, now {now}"]
    found = []
    for was, step in zip(old, new, strict=True):
        for name in dict.fromkeys([*step.options, *was.options]):
            found += describe_change(
                f"the option {name} of the step {step.use}", was.options.get(name), step.options.get(name)
            )
        found += describe_change(
            f"fields= of the step {step.use}", ",".join(was.fields) or None, ",".join(step.fields) or None
        )
        changed = ["code"] if was.code != step.code else []
        changed += [f"file {name}" for name in was.files | step.files if was.files.get(name) != step.files.get(name)]
        found += [f"the {part} of the step {step.use} has changed" for part in changed]
    return found


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports a library that only some steps need."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(
            f"The extra {extra} is missing ({cause_of(error)}). "
            f"Install it with `pip install '.[{extra}]'` in tokcore's checkout."
        ) from None
