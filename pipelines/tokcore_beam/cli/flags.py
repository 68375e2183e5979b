"""Makes a command's flags and help from its option groups, and parses a call with argparse."""

import argparse
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn

from tokcore.core.errors import UsageError, suggestion
from tokcore.core.options import Option, Options, flag, options_of
from tokcore_beam.jobs.call import Call, Display, make_call
from tokcore_beam.runners.base import RunnerOptions
from tokcore_beam.runners.beam_private import is_switch

_FLAG = re.compile(r"--[a-z]|-h$")
# These may be given twice, and the last value counts, so that a script can override them. None changes a record.
_OVERRIDABLE = {"--output", "--workers", "--runner", "--max-rejects", "--max-shrink"}
_ESCAPE = re.compile(r"(\\\\?)([nt])(?=([a-z]*))")


class Command(NamedTuple):
    options: type[Options]
    main: Callable[[Call], int | None]
    positional: tuple[str, ...] = ()  # The options that are given with no flag. A command with none takes a job file.
    runs_a_pipeline: bool = True

    @property
    def groups(self) -> list[type[Options]]:
        return [self.options, RunnerOptions, Display] if self.runs_a_pipeline else [self.options, Display]

    @property
    def known(self) -> dict[str, Option]:
        return {each.name: each for group in self.groups for each in options_of(group)}

    @property
    def usage(self) -> str:
        leading = (each for each in options_of(self.options) if each.name in self.positional)
        return " ".join(f"{each.metavar}{'...' if each.is_list else ''}" for each in leading) or "[JOB.toml]"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


class _OneValue(argparse.Action):
    """Stores a flag's value. A second value is refused, where argparse would silently forget the first."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, name: str | None = None) -> None:
        if value == []:  # Before Python 3.13, that is what argparse makes of --flag=--.
            value = "--"
        earlier = getattr(namespace, self.dest, value)
        if earlier != value and name not in _OVERRIDABLE:
            cure = "Give it once"
            if name == "--text-field":
                cure = f"To join the fields, give --text-template '{{{earlier}}} {{{value}}}'"
            raise UsageError(f"{name} takes one value, but was given {earlier!r} and {value!r}. {cure}.")
        setattr(namespace, self.dest, value)


def parse(name: str, summary: str, command: Command, arguments: Sequence[str]) -> Call:
    """All that follows a `--` goes to Beam unchecked. A command that has no pipeline takes it for no flag."""
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    known, rest = command.known, list(arguments[cut + 1 :])
    own, for_beam = _separate(arguments[:cut], known, command.runs_a_pipeline)
    parser = _parser(name, summary, command, known)
    values = {key: value for key, value in vars(parser.parse_intermixed_args(own)).items() if value not in (None, [])}
    for key in values.keys() & {"text_template", "separator"}:
        values[key] = _ESCAPE.sub(partial(_unescaped, flag(key)), values[key])
    job_file = values.pop("job_file", None)
    if not command.runs_a_pipeline:
        if job_file:  # `verify` reads it, but takes none of its options from there.
            values["job"], job_file = job_file, None
        for key in command.positional:
            if rest and key not in values:
                values[key] = rest.pop(0)
        if rest:
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
    elif values.get("datasets", [""])[0].endswith(".toml"):  # An export's job file comes before its datasets.
        job_file, *datasets = values.pop("datasets")
        values |= {"datasets": datasets} if datasets else {}
    for missing in () if job_file or "job" in values else (each for each in command.positional if each not in values):
        raise UsageError(f"Give {known[missing].help}. See tokcore {name} --help.")
    call = make_call(command.options, job_file, values, for_beam)
    return call._replace(beam_arguments=[*call.beam_arguments, *rest])


def _negation(each: Option) -> str:
    return each.name.removeprefix("no_") if each.name.startswith("no_") else f"no_{each.name}"


def _separate(
    arguments: Sequence[str], known: Mapping[str, Option], has_beam: bool
) -> tuple[list[str], dict[str, list[str]]]:
    """tokcore's own arguments, spelt with dashes, and the other flags with their values, by name.

    argparse's parse_known_args cannot do this. It would take the value in `--project P` for a job file, and all of
    `--environment_config='{"a": 1}'` for one more --input, because it has a space.
    """
    negations = [flag(_negation(each)) for each in known.values() if each.kind is bool or each.adds]
    ours = {"--help", *(each.flag for each in known.values()), *negations}
    single = {each.flag for each in known.values() if each.kind is not bool and not each.is_list and not each.each}
    own: list[str] = []
    others: dict[str, list[str]] = {}
    rest = list(arguments)
    while rest:
        argument = rest.pop(0)
        given, equals, value = argument.partition("=")
        name = given[2:].replace("-", "_")
        if not argument.startswith("--"):
            own.append(argument)
        elif flag(name) in ours:
            if flag(name) in single and not equals and rest and not _FLAG.match(rest[0]):
                equals, value = "=", rest.pop(0)  # argparse would take a value such as --- for a flag.
            own.append(flag(name) + equals + value)
        elif not has_beam:
            hint = suggestion(flag(name), [each.flag for each in known.values()]) or " See --help."
            raise UsageError(f"Unknown option {flag(name)}.{hint}")
        else:
            others.setdefault(name, []).append(f"--{name}{equals}{value}")
            if not equals and rest and _is_value_of(name, rest[0]):
                others[name].append(rest.pop(0))
    return own, others


def _is_value_of(beam_flag: str, word: str) -> bool:
    if word.startswith("--") or word.endswith(".toml"):
        return False
    return word.lower() in ("true", "false") or not is_switch(beam_flag)


def _unescaped(name: str, found: re.Match[str]) -> str:
    """Reads \\n and \\t in a value. A shell leaves each as two characters, which would be in every record."""
    backslashes, letter, rest = found.groups()
    if len(backslashes) == 2:
        return f"\\{letter}"
    character, meaning = ("\n", "line end") if letter == "n" else ("\t", "tab")
    if rest:  # As in LaTeX's \nabla and \text.
        raise UsageError(
            f"Does \\{letter}{rest} in {name} begin with a {meaning}? If so, write the value as $'...' in "
            "bash, or put it in a job file. If the backslash is text, double it."
        )
    return character


def _parser(name: str, summary: str, command: Command, known: Mapping[str, Option]) -> argparse.ArgumentParser:
    parser = _Parser(
        prog=f"tokcore {name}",
        usage=f"tokcore {name} {command.usage} [options]",
        description=f"{summary[0].upper()}{summary[1:]}.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    for each in (known[key] for key in command.positional):
        count = "*" if each.is_list else "?"
        parser.add_argument(each.name, nargs=count, default=None, metavar=each.metavar, help=each.help)
    if "job" in known or not command.positional:
        about = "a file with any of these options as keys; flags override it, and add to its steps"
        about = "the same as --job" if "job" in known else about
        parser.add_argument("job_file", nargs="?", default=None, metavar="JOB.toml", help=about)
    section_of = cache(lambda group: parser.add_argument_group(group.__doc__))
    for each in (each for each in known.values() if each.name not in command.positional):
        _add(section_of(each.group), each)
        if each.adds and command.runs_a_pipeline:
            about = f"leave out the job file's {each.name}; without this, {each.flag} adds to them"
            section_of(each.group).add_argument(flag(_negation(each)), action="store_true", help=about)
    return parser


def _add(section: Any, each: Option) -> None:
    about = each.help.replace("%", "%%")
    if each.kind is bool:
        section.add_argument(flag(each.name), action="store_true", help=about)
        section.add_argument(flag(_negation(each)), dest=each.name, action="store_false", help=argparse.SUPPRESS)
        return
    if not each.required and each.default not in (None, ()):
        about += f" (default: {each.default})"
    metavar = each.metavar or "|".join(each.choices)
    add = partial(section.add_argument, each.flag, dest=each.name, help=about)
    if each.each:
        add(metavar=metavar, action="append")
    elif each.is_list:
        add(metavar=metavar, action="extend", nargs="+")
    elif metavar.startswith("["):  # As in --dropped [REASON], the value may be left out.
        add(metavar=metavar.strip("[]"), action=_OneValue, nargs="?", const="")
    else:
        add(metavar=metavar, action=_OneValue)
