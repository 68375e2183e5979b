"""Writes the lists of options in docs/options.md from the options' declarations. `make docs` runs it."""

import re
import textwrap
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from pkgutil import resolve_name

from tokcore.core.options import options_of
from tokcore.steps import BUILT_IN
from tokcore_beam.cli.main import COMMANDS, command_named

PAGE = Path(__file__).parents[1] / "docs/options.md"
MARK = "<!-- `make docs` writes the rest of this page from the options' declarations. -->"
WIDTH = 120


def wrapped(text, indent=""):
    return textwrap.fill(text, WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def sentence(text):
    return f"{text[0].upper()}{text[1:]}."


def bullet(spelling, option, note="", indent=""):
    text = f"{indent}- `{spelling}`: {option.help}. {'Required.' if option.required else note}"
    return wrapped(text, indent=indent + "  ")


def flag_bullet(option):
    value = option.metavar or "|".join(option.choices)
    if option.is_list and not option.each:
        value += "..."
    has_default = option.kind is not bool and option.default not in (None, ())
    return bullet(f"{option.flag} {value}".strip(), option, f"Default: `{option.default}`." if has_default else "")


def step_bullet(option, note):
    if option.required or option.default in (None, ()):
        value = option.metavar
    elif isinstance(option.default, tuple):
        value = ",".join(option.default)
    else:
        value = str(option.default).lower() if option.kind is bool else option.default
    return bullet(f"{option.name}={value}", option, note, indent="  ")


def step_bullets(options):
    """Options that differ only in a number share a bullet."""
    for _, alike in groupby(options, lambda option: re.sub(r"\d+", "N", option.help)):
        first, *others = alike
        likewise = ", ".join(f"`{each.name}={each.default}`" for each in others)
        yield step_bullet(first, f"Likewise {likewise}." if others else "")


def groups_of(command):
    """The command's flags, under the groups that its --help shows."""
    groups = defaultdict(list)
    for group in command.groups:
        for option in options_of(group):
            if option.name not in command.positional:
                groups[option.group].append(option)
    return groups


def title_and_note(group):
    """A group's docstring is its title, and may go on with a note in brackets."""
    title, _, note = group.__doc__.partition(" (")
    return title, note.removesuffix(")")


def usage(name, command):
    return f"`tokcore {name} {command.usage} [options]`: {COMMANDS[name]}."


def run_paragraphs(command):
    yield wrapped(usage("run", command))
    for group, options in groups_of(command).items():
        title, note = title_and_note(group)
        yield f"### {title}"
        if note:
            yield wrapped(sentence(note))
        yield "\n".join(map(flag_bullet, options))


def other_paragraphs(name, command, groups_of_run):
    """What `run` has too is only named, and the flags that differ from those of `run` are listed."""
    shared, bullets = [], []
    of_run = {flag_bullet(each) for options in groups_of_run.values() for each in options}
    for group, options in groups_of(command).items():
        same = [each for each in options if flag_bullet(each) in of_run]
        bullets += [flag_bullet(each) for each in options if each not in same]
        title = next((title_and_note(each)[0] for each in groups_of_run if issubclass(group, each)), None)
        if title is None:
            shared += [f"`{each.flag}`" for each in same]
        elif title != "Printing":
            shared.append(f"[{title}](#{title.lower().replace(' ', '-')})")
    yield wrapped(usage(name, command) + (f" As for `run`, it takes {', '.join(shared)}." if shared else ""))
    yield "\n".join(bullets)


def paragraphs():
    commands = {name: command_named(name) for name in COMMANDS}
    for name, command in commands.items():
        yield f"## tokcore {name}"
        if name == "run":
            yield from run_paragraphs(command)
        else:
            yield from other_paragraphs(name, command, groups_of(commands["run"]))
    yield "## Built-in steps"
    yield "[Cleaning](cleaning.md) explains each step. An option is shown with its default, if it has one."
    yield "\n".join(
        "\n".join([f"- **{name}**", *step_bullets(options_of(resolve_name(home).options_type))])
        for name, home in BUILT_IN.items()
    )


def renewed():
    """The page as it should be. What stands above the mark is written by hand."""
    introduction = PAGE.read_text().partition(MARK)[0]
    return introduction + "\n\n".join([MARK, *paragraphs()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(renewed())
