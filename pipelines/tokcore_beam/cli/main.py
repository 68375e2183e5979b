"""Picks the command, and turns errors and signals into a message and an exit code."""

import gc
import json
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

import tokcore
from tokcore.core.errors import TokcoreError, UsageError, as_tokcore_errors, cause_of, printable, suggestion
from tokcore_beam import process
from tokcore_beam.cli import commands, versions
from tokcore_beam.cli.flags import Command, parse

COMMANDS = {
    "build": "make all the datasets of a recipe and their mix, doing only what has changed",
    "run": "tokenize text into a dataset, doing only what has changed since the last run",
    "preview": "estimate a run from a sample: its drops, tokens, size and time, with one tokenizer or several",
    "inspect": "show a dataset's counts, inputs, lengths and a record, or the records that it dropped",
    "find": "list the documents of a dataset that hold a phrase",
    "why": "follow an input line to its place in a dataset, or to what dropped it",
    "verify": "check a dataset's hashes, indexes, ids and counts",
    "export": "make datasets ready for a trainer: dedup, shuffle, pack and convert",
    "versions": "list, compare, roll back to, tag, check out and clear a dataset's versions",
    "train-tokenizer": "learn a BPE or Unigram tokenizer from a corpus",
    "vocab": "count the words of a corpus, and write the commonest as a .tokens file",
    "elmo": "write each short line of the One Billion Word shards as ELMo characters",
}


class Terminated(KeyboardInterrupt):
    """SIGTERM, which is handled as Ctrl-C is."""


def command_named(name: str) -> Command:
    if name not in COMMANDS:
        raise UsageError(f"Unknown command {name}.{suggestion(name, COMMANDS)} See tokcore --help.")
    return versions.COMMAND if name == "versions" else getattr(commands, name.upper().replace("-", "_"))


def main(arguments: Sequence[str]) -> int:
    # An error can come before the flags are parsed, and must still be shown as these two ask.
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    debug, as_json = "--debug" in own, "--json" in own
    try:
        if not arguments or arguments[0] in ("-h", "--help", "help", "--version"):
            print(f"tokcore {tokcore.__version__}" if "--version" in arguments else _overview())
            return 0 if arguments else 2
        name = arguments[0]
        command = command_named(name)
        with process.left_unconfigured(), as_tokcore_errors():
            call = parse(name, COMMANDS[name], command, arguments[1:])
            debug, as_json = call.display.debug, call.display.json
            return command.main(call) or 0
    except SystemExit as request:  # From argparse, for --help or for a bad value of one of Beam's flags.
        return request.code if isinstance(request.code, int) else 2
    except BrokenPipeError:
        return 1
    except (Exception, KeyboardInterrupt) as error:
        if debug:
            traceback.print_exception(error)
        elif isinstance(error, TokcoreError):  # A note is a step's traceback, or says what state the output is in.
            for line in "\n".join(getattr(error, "__notes__", ())).splitlines():
                print(printable(line), file=sys.stderr)
        message, code = _explain(error)
        print(f"tokcore: {printable(message)}", file=sys.stderr)
        if as_json:
            print(json.dumps({"status": "failed", "error": message, "exit_code": code}))
        return code


def _explain(error: BaseException) -> tuple[str, int]:
    if isinstance(error, TokcoreError):
        return str(error), error.exit_code
    if isinstance(error, KeyboardInterrupt):
        number = signal.SIGTERM if isinstance(error, Terminated) else signal.SIGINT
        state = getattr(error, "__notes__", ["What was published is whole; run the same command to go on."])
        return " ".join(["Interrupted.", *state]), 128 + number
    return f"Unexpected {type(error).__name__}: {cause_of(error)}. --debug shows the traceback.", 1


def _overview() -> str:
    lines = [f"  {name:<17}{summary}" for name, summary in COMMANDS.items()]
    head = "usage: tokcore COMMAND [options]\n\nTurns sharded text into token shards for training.\n\ncommands:"
    return "\n".join([head, *lines, "", "`tokcore COMMAND --help` lists a command's options."])


def _terminate(*_: object) -> None:
    raise Terminated


def console() -> NoReturn:
    """The `tokcore` program. What it sets holds for the whole process, so `main` leaves that to this function."""
    signal.signal(signal.SIGTERM, _terminate)
    process.take_over()
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    if "--debug" in sys.argv:
        logging.basicConfig(level=logging.INFO)
    else:
        process.show_only_steps()
    code = main(sys.argv[1:])
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:
        code = code or 1
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python tries again as it exits.
    gc.freeze()  # Spares the exit a walk through all of Beam's objects.
    sys.exit(code)
