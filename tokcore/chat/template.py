"""One compiled chat template, and what it wrote for a conversation."""

import copy
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from jinja2 import TemplateSyntaxError, Undefined, nodes

from tokcore.chat.conversation import TEMPLATE_REFUSED, Conversation, Refused
from tokcore.chat.meter import METER, Meter, TooMuchWork
from tokcore.chat.sandbox import END, Sandbox, is_generation_tag
from tokcore.core.errors import UsageError, cause_of, cited, printable

Pass = tuple[int, int, Any]  # Where one pass of a loop starts and ends in the text, and its item.

_VARYING = {"messages", "tools", "namespace", "cycler", "joiner"}  # The last three make things that change.


class Rendering(NamedTuple):
    text: str
    passes: dict[int, list[Pass]]  # By the loop's number.


class _NoToken(Undefined):
    """A token that the tokenizer does not name. A template may test for it, but Jinja would write it as nothing."""

    def __str__(self) -> str:
        name = self._undefined_name
        raise UsageError(
            f"The chat template writes the {name}, but the tokenizer names none. Give it as --template-var "
            f"{name}=TOKEN, or as --template-var {name}= if the model has none."
        )


class Template:
    def __init__(self, name: str, source: str, variables: Mapping[str, Any], today: datetime) -> None:
        self._sandbox = sandbox = Sandbox(today)
        try:
            tree = sandbox.parse(source)
            self._compiled = sandbox.from_string(tree)
        except (TemplateSyntaxError, SyntaxError, RecursionError, ValueError) as error:
            where = f" in line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
            raise UsageError(
                f"The chat template{name} does not compile: {printable(cause_of(error))}{where}. "
                "Mend it, or give another with --chat-template."
            ) from None
        unnamed = {name: _NoToken(name=name) for name in ("bos_token", "eos_token")}
        self._variables = {**sandbox.globals, "documents": None, **unnamed, **variables}
        self.source = source
        uses = [_uses_in(statement) for statement in tree.body]
        self.names = {name for reads, _ in uses for name in reads}
        self.has_tags = "endgeneration" in source and _has_usable_tags(tree)
        self.steady_loops = _steady_loops(tree, uses)
        self.roles = set(_roles_tested(tree))

    def with_variables(self, variables: Mapping[str, Any]) -> "Template":
        other = copy.copy(self)
        other._variables = self._variables | dict(variables)
        return other

    def render(self, conversation: Conversation, prompt: bool = False) -> Rendering:
        """With `prompt`, the text ends as it does when the model is to answer."""
        prompt = prompt or conversation.awaits_answer
        given = {"messages": conversation.messages, "tools": conversation.tools, "add_generation_prompt": prompt}
        given = conversation.variables | given
        variables = self._variables | given
        variables[METER] = Meter(given)
        texts, size = [], 0
        passes: dict[int, list[Pass]] = {}
        started: dict[int, tuple[int, Any]] = {}
        try:
            context = self._sandbox.context_class(self._sandbox, variables, None, self._compiled.blocks)
            chunk: Any
            for chunk in self._compiled.root_render_func(context):
                if type(chunk) is not tuple:
                    texts.append(chunk)
                    size += len(chunk)
                    continue
                loop, item = chunk
                if last := started.pop(loop, None):
                    passes.setdefault(loop, []).append((last[0], size, last[1]))
                if item is not END:
                    started[loop] = size, item
        except (RecursionError, MemoryError, OverflowError):
            raise TooMuchWork from None
        except (TooMuchWork, UsageError):
            raise
        except Exception as error:  # A template can raise whatever Python's operators can.
            cause = printable(cause_of(error))
            detail = f"The chat template refuses this conversation: {cause if cause in self.source else cited(cause)}."
            raise Refused(TEMPLATE_REFUSED, f"{detail} Change it, or give another --chat-template.") from error
        return Rendering("".join(texts), passes)

    def tried(self, conversation: Conversation, prompt: bool = False) -> Rendering | None:
        """For probes: None if the template refuses it."""
        try:
            return self.render(conversation, prompt)
        except Refused:
            return None


def _uses_in(statement: nodes.Node) -> tuple[set[str], set[str]]:
    """The names that a statement reads, and those that it sets."""
    found: list[Any] = [statement] if isinstance(statement, nodes.Macro) else []
    found += statement.find_all((nodes.Name, nodes.Macro))
    reads: set[str] = set()
    writes: set[str] = set()
    for each in found:
        if (use := getattr(each, "ctx", "store")) != "param":
            (reads if use == "load" else writes).add(each.name)
    return reads, writes


def _roles_tested(tree: nodes.Template) -> Iterator[str]:
    """The strings that the template compares a role with."""
    for test in tree.find_all(nodes.Compare):
        inside: list[Any] = list(test.find_all((nodes.Name, nodes.Getattr, nodes.Const)))
        words = [getattr(each, "name", None) or getattr(each, "attr", None) or each.value for each in inside]
        if any("role" in str(word) for word in words):
            yield from (each.value for each in inside if isinstance(each, nodes.Const) and each.value != "role")


def _has_usable_tags(tree: nodes.Template) -> bool:
    """Whether it has generation tags, and none inside a macro or a variable, whose text could end up anywhere."""
    holders = (nodes.Macro, nodes.AssignBlock, nodes.FilterBlock, nodes.Block, nodes.CallBlock, nodes.For)
    held = [
        tag
        for holder in tree.find_all(holders)
        if not is_generation_tag(holder) and getattr(holder, "recursive", True)
        for tag in holder.find_all(nodes.CallBlock)
    ]
    return any(map(is_generation_tag, tree.find_all(nodes.CallBlock))) and not any(map(is_generation_tag, held))


def _steady_loops(tree: nodes.Template, uses: list[tuple[set[str], set[str]]]) -> set[int]:
    """The outermost loops after which the template writes the same for every conversation."""
    varying = set(_VARYING)
    while more := {name for reads, writes in uses if reads & varying for name in writes} - varying:
        varying |= more
    last = max((at for at, (reads, _) in enumerate(uses) if reads & varying), default=0)
    steady = {id(statement) for statement in tree.body[last:]}
    return {number for number, loop in enumerate(tree.find_all(nodes.For)) if id(loop) in steady}
