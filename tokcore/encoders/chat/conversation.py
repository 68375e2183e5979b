"""A conversation as a chat template takes it, and the texts in it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

Message = dict[str, Any]
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# Where in a message a text stands.
CONTENT, REASONING, ARGUMENT, DATA = "content", "reasoning", "argument", "data"


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    untrained: frozenset[int] = frozenset()  # The numbers of the answers that are marked as not to be learnt.
    prompt_count: int = 0  # How many of the messages are a prompt, whose answers are only context.
    variables: dict[str, Any] = field(default_factory=dict)  # The record's own, for the template.

    def with_messages(self, messages: list[Message]) -> "Conversation":
        return replace(self, messages=messages)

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


def is_plain(message: Message) -> bool:
    return len(message) == 2 and type(message.get("content")) is str


def texts_of(message: Message) -> list[str]:
    """Those of its content. None of a tool's result that is data and not text."""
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
