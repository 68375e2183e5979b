"""Options are declared once, as struct fields. Flags, TOML keys, checks, help and docs/options.md come from there."""

import contextlib
import hashlib
import json
import os
import tomllib
import types
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
import msgspec.inspect

from tokcore.core.errors import UsageError, cause_of, suggestion

_LONGEST_SHOWN = 100  # Characters of a value in a message. A chat template has thousands.


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """A group of options. A field that is itself a group adds its options under their own names."""


Group = TypeVar("Group", bound=Options)


def option(
    help: str,
    metavar: str | None = None,
    *,
    path: Literal["always", "if-found"] | None = None,
    among: Collection[str] = (),
    each: tuple[str, Callable[[Any, str], Any]] | None = None,
) -> msgspec.Meta:
    """Describes an option. A `path` in a job file is relative to that file. `among` is a table that has the choices.

    `each` is for a list whose flag is given once an item. It is that flag's name, and a function that reads an item,
    given the folder that its paths are relative to.
    """
    return msgspec.Meta(description=help, extra={"metavar": metavar, "path": path, "among": among, "each": each})


Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
Name = Annotated[str, msgspec.Meta(min_length=1)]
Paths = Annotated[tuple[Name, ...], msgspec.Meta(min_length=1)]
Inputs = Annotated[
    Paths,
    option("files, folders or globs to read; local, or gs://, s3://, hf:// or https:// URLs", "PATH", path="always"),
]
OutputFolder = Annotated[
    Name,
    option(
        "the dataset's folder, local or a gs:// or s3:// URL; it must be new, empty or tokcore's own",
        "DIR",
        path="always",
    ),
]


class Option(NamedTuple):
    """One declared option, with all that its flag and its help are made of."""

    name: str
    group: type[Options]
    annotation: Any
    default: Any
    help: str
    metavar: str | None
    path: str | None
    among: Collection[str]
    each: tuple[str, Callable[[Any, str], Any]] | None

    @property
    def flag(self) -> str:
        return flag(self.each[0] if self.each else self.name)

    @property
    def kind(self) -> Any:
        """The annotation without its constraints and without `| None`."""
        kind = self.annotation
        while typing.get_origin(kind) in (typing.Annotated, typing.Union, types.UnionType):
            kind = typing.get_args(kind)[0]
        return kind

    @property
    def is_list(self) -> bool:
        return typing.get_origin(self.kind) is tuple

    @property
    def adds(self) -> bool:
        """Whether its flag adds to a job file's items. A list that cannot be empty, as of inputs, is replaced."""
        limits = typing.get_args(self.annotation)[1:]
        return self.is_list and not any(getattr(each, "min_length", None) for each in limits)

    @property
    def choices(self) -> tuple[str, ...]:
        return typing.get_args(self.kind) if typing.get_origin(self.kind) is Literal else tuple(self.among)

    @property
    def required(self) -> bool:
        return self.default is msgspec.NODEFAULT


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _is_group(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Options)


def options_of(group: type[Options]) -> Iterator[Option]:
    """The options of a group and of the groups inside it, in the order of their declaration."""
    for field in msgspec.structs.fields(group):
        if _is_group(field.type):
            yield from options_of(field.type)
        else:
            meta = typing.get_args(field.type)[-1]
            yield Option(field.name, group, field.type, field.default, meta.description, **meta.extra)


def build(group: type[Group], values: Mapping[str, Any], spell: Callable[[str], str] = flag) -> Group:
    """Checks flat `values`, which may be strings from a command line, and makes the group of them."""
    known = {each.name: each for each in options_of(group)}
    for name in values:
        if name not in known:
            raise UsageError(f"Unknown option {name}.{suggestion(name, known)}")
    for each in known.values():
        if each.required and values.get(each.name) is None:
            raise UsageError(f"{spell(each.name)} is required: {each.help}.")
    checked = {name: _convert(known[name], value, spell) for name, value in values.items() if value is not None}
    return _assemble(group, checked)


def pick(group: type[Group], values: Mapping[str, Any]) -> Group:
    """Builds the group from those `values` that are its own."""
    return build(group, {each.name: values[each.name] for each in options_of(group) if each.name in values})


def _assemble(group: type[Group], values: Mapping[str, Any]) -> Group:
    fields = msgspec.structs.fields(group)
    inner = {field.name: _assemble(field.type, values) for field in fields if _is_group(field.type)}
    return group(**{field.name: values[field.name] for field in fields if field.name in values}, **inner)


def _convert(each: Option, value: Any, spell: Callable[[str], str]) -> Any:
    if each.each:
        return tuple(each.each[1](item, "") for item in _listed(value))
    if each.is_list:
        value = [_plain(item) for item in _listed(value)]
    with contextlib.suppress(msgspec.ValidationError):
        converted = msgspec.convert(_plain(value), each.annotation, strict=False)
        if not each.among or converted in each.among:
            return converted
    raise UsageError(f"{spell(each.name)} cannot be {value!r}: give {_expected(each, value)}.")


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _plain(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _expected(each: Option, value: Any) -> str:
    """What to give in place of a value that was refused, as the end of a sentence."""
    if each.choices:
        return "one of " + ", ".join(each.choices)
    if each.kind in (int, float):
        info: Any = msgspec.inspect.type_info(each.annotation)
        while not isinstance(info, msgspec.inspect.IntType | msgspec.inspect.FloatType):
            info = info.types[0] if isinstance(info, msgspec.inspect.UnionType) else info.type
        if each.kind is float:
            if info.ge != 0:
                return "a number"
            return "a number from 0 to 1" if info.le == 1 else "a number of at least 0"
        too_high = str(value).isdecimal() and info.le is not None and int(value) > info.le
        return "a whole number " + (f"of at most {info.le}" if too_high else f"of at least {info.ge}")
    return "true or false" if each.kind is bool else f"a value of the form {each.metavar}"


def flatten(group: Options) -> dict[str, Any]:
    """The group's values by option name, as JSON would hold them."""
    values: dict[str, Any] = {}
    for name, value in msgspec.structs.asdict(group).items():
        values |= flatten(value) if isinstance(value, Options) else {name: value}
    return msgspec.json.decode(msgspec.json.encode(values))


def describe_change(title: str, old: Any, new: Any) -> list[str]:
    """A phrase that says how an option has changed, if it has."""
    if json_digest(old) == json_digest(new):
        return []
    before, now = _shown(old), _shown(new)
    if max(len(before), len(now)) > _LONGEST_SHOWN:
        return [f"{title} has changed"]
    return [f"{title} was {before}, now {now}"]


def _shown(value: Any) -> str:
    if value is None:
        return "not given"
    if isinstance(value, bool):
        return "on" if value else "off"
    return value if isinstance(value, str) and value.strip() else json.dumps(value, ensure_ascii=False)


def that_are_set(values: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out what is None, off or empty, so that a new option changes no dataset's hash. 0 is a value."""
    return {name: value for name, value in values.items() if value or type(value) in (int, float)}


def read_toml(path: str) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            return tomllib.loads(file.read())
    except OSError as error:
        raise UsageError(f"Cannot read the job file {path}: {cause_of(error)}. Data files go after --input.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not a TOML job file: {cause_of(error)}. Data files go after --input.") from None


def is_recipe(keys: Mapping[str, Any]) -> bool:
    return "sources" in keys


def read_job_file(path: str, group: type[Options]) -> dict[str, Any]:
    if is_recipe(keys := read_toml(path)):
        raise UsageError(f"{path} is a recipe. Give it to tokcore build, or give this command one of its datasets.")
    return job_values(keys, path, group)


def job_values(keys: Mapping[str, Any], path: str, group: type[Options]) -> dict[str, Any]:
    """Keys of the TOML file `path`, with `_` for `-` and with paths made relative to the file."""
    values = {key.replace("-", "_"): value for key, value in keys.items()}
    for key in keys:
        if "-" in key and (twin := key.replace("-", "_")) in keys:
            raise UsageError(f"{path} has both {key} and {twin}, which are one option. Leave one of them out.")
    for each in options_of(group):
        if each.each and each.name in values:
            values[each.name] = [each.each[1](item, os.path.dirname(path)) for item in _listed(values[each.name])]
        elif each.path and each.name in values:
            values[each.name] = _beside(os.path.dirname(path), values[each.name], each.path == "always")
    return values


def overlaid(group: type[Options], from_file: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Flags or keywords override a job file's values, but add to some lists. `no_NAME` first empties such a list."""
    values = {**from_file, **given}
    declared = {each.name for each in options_of(group)}
    for each in options_of(group):
        if each.adds:
            switch = f"no_{each.name}"
            clears = values.get(switch) if switch in declared else values.pop(switch, False)
            lists = [None if clears else from_file.get(each.name), given.get(each.name)]
            values[each.name] = [item for items in lists if items is not None for item in _listed(items)]
    return values


def _beside(folder: str, value: Any, always: bool) -> Any:
    """Makes a path relative to the job file's folder. Unless `always`, the value may be a model's name instead."""
    if isinstance(value, list):
        return [_beside(folder, item, always) for item in value]
    if not isinstance(value, str) or not value or "://" in value:
        return value
    path = os.path.join(folder, os.path.expanduser(value))
    # A bare word such as `bytes` or `gpt2` is a name, unless a file is called that.
    found = os.path.isfile(path) or ("/" in value and os.path.isdir(path)) or value.startswith(".")
    named_folder = os.path.isdir(path) and value not in ("bytes", "elmo", "none")
    return path if always or found or named_folder else value


def json_digest(value: Any) -> str:
    """The SHA-256 of settings, or of anything else that JSON can hold. The order of keys does not count."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()
