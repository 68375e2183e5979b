"""Follows the manual's examples."""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pkgutil import resolve_name
from types import ModuleType

from tests.support import GPT2, ROOT, model, with_a_tokenizer, write

PAGES = {path.name: path for path in [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]}
BLOCK = re.compile(r"(<!-- (?:not run: .+|needs trainers) -->\n)? *```(\w*)\n((?s:.*?)) *```\n")
SHELL_TOOLS = ("cp", "echo", "mkdir", "printf")  # Lines that install things or start a trainer are passed over.


def blocks_of(page, with_trainers=False, until=None):
    """The page's examples, or those above the heading `until`."""
    marks = ("", "<!-- needs trainers -->\n") if with_trainers else ("",)
    text = PAGES[page].read_text()
    found = BLOCK.findall(text[: text.index(f"# {until}\n")] if until else text)
    return [
        (kind, textwrap.dedent(code))
        for mark, kind, code in found
        if mark in marks and kind in ("sh", "python", "toml", "text")
    ]


class Reader:
    """Follows a page, as someone with a clone and a folder called corpus would."""

    def __init__(self, cli, monkeypatch):
        self.cli, self.monkeypatch, self.scope, self.printed, self.done = (
            cli,
            monkeypatch,
            {"__name__": "__main__"},
            "",
            0,
        )

    def follow(self, kind, code):
        if table := re.match(r"# In (tokcore\S+)\n(.*),\n", code):
            self.add_to_table(*table.groups())
        elif name := re.match(r"# (tokcore/\S+)\.py\n", code):
            module = ModuleType(name[1].replace("/", "."))
            self.monkeypatch.setitem(sys.modules, module.__name__, module)
            exec(code, vars(module))
        elif name := re.match(r"# (\S+\.(py|toml))\n", code):
            write(name[1], code)
        else:
            getattr(self, kind)(code)

    def add_to_table(self, name, line):
        self.monkeypatch.setitem(resolve_name(name), *eval(f"{{{line}}}").popitem())

    def sh(self, code):
        self.printed = ""
        for line in code.replace("\\\n", " ").splitlines():
            command, *arguments = shlex.split(line, comments=True) or [""]
            if command == "tokcore":
                assert with_a_tokenizer(arguments) == arguments, line
                self.printed += self.cli(*arguments).out
                self.done += 1
            elif command == "cd":
                os.chdir(*arguments)
            elif command in SHELL_TOOLS:
                subprocess.run(line, shell=True, check=True)

    def text(self, code):
        assert [
            line for line in code.splitlines() if line.strip() not in map(str.strip, self.printed.splitlines())
        ] == [], self.printed

    def python(self, code):
        for statement in ast.parse(code).body:
            comment = code.splitlines()[statement.end_lineno - 1].partition("  # ")[2]
            source = ast.unparse(statement)
            try:
                expected = ast.literal_eval(comment)
            except (SyntaxError, ValueError):
                exec(source, self.scope)
            else:
                assert eval(source, self.scope) == expected, source
        self.done += 1


def follow(page, cli, monkeypatch, with_trainers=False, until=None):
    """Gives the reader, whose `scope` has what the page's Python has made."""
    shutil.copytree(ROOT / "configs", "configs")
    write("corpus/posts.jsonl", (ROOT / "configs/sample/posts.jsonl").read_bytes())
    for file in (model(GPT2) / "vocab.json", model(GPT2) / "merges.txt", model("google-t5/t5-small") / "spiece.model"):
        shutil.copy(file, ".")
    reader = Reader(cli, monkeypatch)
    for kind, code in blocks_of(page, with_trainers, until):
        reader.follow(kind, code)
    return reader
