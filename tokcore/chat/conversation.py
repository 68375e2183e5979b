"""A conversation as a chat template takes it: its texts, its roles, and the reasons for which it can be refused.

To learn what a template does, tokcore renders probes: conversations with a label in place of each text. A label is a
number that is easy to find again, so it shows where the template put that text.
"""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from tokcore.core.errors import cited, printable, with_citations
from tokcore.sources.values import strings_in, with_strings

Result = TypeVar("Result")
Message = dict[str, Any]
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# Where in a message a text stands.
CONTENT, REASONING, ARGUMENT, DATA = "content", "reasoning", "argument", "data"

# The reasons for which a conversation is rejected.
MALFORMED, TEMPLATE_REFUSED, NOT_LOCATED = "malformed_conversation", "template_refused", "turns_not_located"
PART_LOST, NO_END_TOKEN = "part_not_rendered", "no_end_token"

ROLES = ("system", "user", "assistant", "tool")
CALLERS = ("function_call", "tool_call")  # An assistant whose content is a call.
# The other names that datasets give the roles.
_SPEAKERS = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "chatbot", "ai", "bard", "bing", *CALLERS), "assistant"),
}
# Some templates give one of these a meaning of its own, and then get it as it is.
_STAND_INS = {
    "developer": "system",
    **dict.fromkeys(
        ("function", "function_response", "tool_response", "tool_result", "observation", "ipython"), "tool"
    ),
}

LABEL = r"70519([0-9]{1,9})91507"  # Digits come through escaping and changes of case as they are.
# For probes.
TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "Probes.",
        "parameters": {
            "type": "object",
            "properties": {"x": {"type": "string", "description": "X."}},
            "required": ["x"],
        },
    },
}


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    untrained: frozenset[int] = frozenset()  # The numbers of the answers that are marked as not to be learnt.
    prompt_count: int = 0  # How many of the messages are a prompt, whose answers are only context.
    variables: dict[str, Any] = field(default_factory=dict)  # The record's own, for the template.
    rejected_count: int = 0  # In a pair, how many of the messages are the rejected side. It follows the chosen one.
    awaits_answer: bool = False  # It is rendered with the template's generation prompt.

    def parted(self) -> list[list[Message]]:
        """The prompt's messages, and those of each side that there is."""
        middle = len(self.messages) - self.rejected_count
        sides = self.messages[self.prompt_count : middle], self.messages[middle:]
        return [self.messages[: self.prompt_count], *filter(None, sides)]

    def with_messages(self, messages: list[Message]) -> "Conversation":
        return replace(self, messages=messages)

    def head(self, size: int) -> "Conversation":
        return self.with_messages(self.messages[:size])

    def answers(self) -> list[int]:
        return [number for number, message in enumerate(self.messages) if message["role"] == "assistant"]

    def prompt(self) -> list[str]:
        """The texts before the first answer. A greeting that nobody asked for is no answer."""
        roles = [message["role"] for message in self.messages]
        asked = roles.index("user") if "user" in roles else 0
        first = next((number for number in self.answers() if number >= asked), len(roles))
        return Conversation(self.messages[:first]).texts()

    def texts(self) -> list[str]:
        """All that is said, in order: of each message its reasoning, its content, and the strings in its calls."""
        if all(map(is_plain, self.messages)):
            return [message["content"] for message in self.messages]
        found: list[str] = []

        def note(text: str, _place: str, _number: int) -> str:
            found.append(text)
            return text

        self.changed(note)
        return found

    def with_texts(self, texts: list[str]) -> "Conversation":
        """A copy that has `texts` in place of its own."""
        if len(texts) != len(self.texts()):
            raise ValueError(f"The conversation has {len(self.texts())} texts, not {len(texts)}.")
        rest = iter(texts)
        return self.changed(lambda *_: next(rest))

    def changed(self, change: Callable[[str, str, int], str]) -> "Conversation":
        """`change` gets each text, its place in its message, and that message's number."""
        return self.with_messages([_changed(each, change, number) for number, each in enumerate(self.messages)])

    def strings(self) -> list[str]:
        """The texts, and every other string too: keys, roles, names, and those in the tools and the variables."""
        return strings_in([self.messages, self.tools, self.variables])

    def with_strings(self, change: Callable[[str], str]) -> "Conversation":
        messages, tools, variables = with_strings([self.messages, self.tools, self.variables], change)
        return replace(self, messages=messages, tools=tools, variables=variables)


def is_plain(message: Message) -> bool:
    """Whether it is just a role and a string."""
    return len(message) == 2 and type(message.get("content")) is str


def texts_of(message: Message) -> list[str]:
    """The texts of a message's content. A tool's result that is data has none."""
    content = message.get("content")
    if isinstance(content, str):
        return [content]
    return [part["text"] for part in content] if isinstance(content, list) and all(map(_is_text, content)) else []


def holds_data(message: Message) -> bool:
    return message.get("content") not in (None, []) and not texts_of(message)


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _changed(message: Message, change: Callable[[str, str, int], str], number: int) -> Message:
    def within(value: Any, place: str) -> Any:
        if isinstance(value, dict):
            return {key: within(each, place) for key, each in value.items()}
        if isinstance(value, list):
            return [within(each, place) for each in value]
        return change(value, place, number) if isinstance(value, str) else value

    message = message | {name: within(message[name], REASONING) for name in REASONING_FIELDS if name in message}
    if holds_data(message):
        message["content"] = within(message["content"], DATA)
    elif isinstance(message.get("content"), list):
        message["content"] = [part | {"text": within(part["text"], CONTENT)} for part in message["content"]]
    elif "content" in message:
        message["content"] = within(message["content"], CONTENT)
    if "tool_calls" in message:
        message["tool_calls"] = [
            with_function(call, arguments=within(call["function"]["arguments"], ARGUMENT))
            for call in message["tool_calls"]
        ]
    return message


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return call | {"function": call["function"] | changes}


class Refused(Exception):
    """One conversation cannot be used. `reason` is for the ledger, and `detail` gives the cause and the cure."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail

    def __str__(self) -> str:
        return with_citations(self.detail)


def attempts(action: Callable[..., Result], *columns: Iterable[Any]) -> tuple[dict[int, Result], dict[int, Refused]]:
    """Calls `action` with each row of the columns. Gives the results and the refusals, both by row."""
    results, refusals = {}, {}
    for row, arguments in enumerate(zip(*columns, strict=True)):
        try:
            results[row] = action(*arguments)
        except Refused as refusal:
            refusals[row] = Refused(refusal.reason, refusal.detail)  # A copy, whose traceback keeps no frames alive.
    return results, refusals


def malformed(detail: str) -> Refused:
    return Refused(MALFORMED, detail)


def not_located(cause: str, cure: str = "") -> Refused:
    cure = cure or "Mark the answers with {% generation %} tags in a --chat-template, or use --train-on all"
    return Refused(NOT_LOCATED, f"{cause}, so tokcore cannot tell what to train. {cure}.")


def quoted(value: Any) -> str:
    return cited(f"'{printable(str(value)[:40])}'")


def usual_name(role: str) -> str:
    """The role under its usual name, such as user for Human. An unknown one stays as it is."""
    folded = role.strip().lower()
    return _SPEAKERS.get(folded, folded if folded in ROLES or folded in _STAND_INS else role)


def basic_role(role: str) -> str:
    return _STAND_INS.get(role, role)


def with_roles_for(conversation: Conversation, known: Collection[str]) -> Conversation:
    """The conversation with only the basic roles, and those that the template tests for, which are `known`.

    Many templates would write any other role too, but no model has learnt it.
    """
    messages = list(conversation.messages)
    for number, message in enumerate(messages):
        if (role := message["role"]) in ROLES or role in known:
            continue
        if role not in _STAND_INS:
            raise malformed(
                f"Message {number + 1} is from {quoted(role)}, which is no known speaker. "
                "Use system, user, assistant or tool."
            )
        messages[number] = message | {"role": _STAND_INS[role]}
    return conversation.with_messages(messages)


# Probes.


def label(number: int) -> str:
    return f"70519{number}91507"


def labels_in(text: str) -> set[int]:
    return set(map(int, re.findall(LABEL, text)))


def dialogue(*roles: str, tools: bool = False) -> Conversation:
    """A probe with a message for each of these roles."""
    messages = [{"role": role, "content": label(number)} for number, role in enumerate(roles)]
    return Conversation(messages, [TOOL] if tools else None)
