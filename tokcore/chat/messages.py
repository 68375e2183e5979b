"""From a record's JSON values to a conversation. This is where the many ways of writing one down are known."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokcore.chat.conversation import (
    CALLERS,
    PART_LOST,
    REASONING_FIELDS,
    ROLES,
    Conversation,
    Message,
    Refused,
    basic_role,
    malformed,
    quoted,
    texts_of,
    usual_name,
)

SET_BY_TOKCORE = ("messages", "tools", "add_generation_prompt")  # Among a template's variables.
_DEEPEST = 64
_CONTENTS = ("content", "value", "refusal")
_WEIGHTS = ("weight", "loss", "train", "loss_mask", "loss_weight")
_TEXT_PARTS = ("text", "input_text", "output_text")
_EXAMPLE = '[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]'
_OR_IGNORE = "If the field is something else, give it to --ignore-field."
_LIKE_MESSAGES = re.compile(r"""\s*+\[?\s*+\{\s*+(["'])(role|content|from|value)\1\s*+:""")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):(?: |$)", re.MULTILINE)  # In HH-RLHF's transcripts.
_NOTHING: Mapping[str, Any] = {}


def read_conversation(value: Any, beside: Mapping[str, Any] = _NOTHING) -> Conversation:
    """`value` is a list of messages or of ShareGPT turns, and `beside` has the record's well-known fields, by name.

    Any of them may be a string of JSON.
    """
    return _completed([], _messages(value, "conversation"), beside)


def read_exchange(prompt: Any, completion: Any, beside: Mapping[str, Any] = _NOTHING) -> Conversation:
    """The same, for a prompt and a completion. Each is a list of messages, one message, or the text of one."""
    before, after = _side(prompt, "prompt", "user"), _side(completion, "completion", "assistant")
    if len(after) > len(before) and after[: len(before)] == before:  # The completion is the whole conversation.
        after = after[len(before) :]
    return _completed(before, after, beside)


def read_parts(parts: Mapping[str, Any], beside: Mapping[str, Any] = _NOTHING) -> Conversation:
    """The same, for a prompt and up to two sides that answer it, each by its name.

    The sides may be whole conversations. Their shared beginning is then the prompt, and `parts` need not have one.
    """
    answers = [(value, name) for name, value in parts.items() if name != "prompt"]
    if "prompt" in parts:
        prompt = _transcript(parts["prompt"], is_prompt=True) or _side(parts["prompt"], "prompt", "user")
        sides = [_side(value, name, "assistant") for value, name in answers]
    else:
        prompt = []
        sides = [_transcript(value) or _side(value, name, "assistant") for value, name in answers]
    if not sides and prompt[-1]["role"] == "assistant":
        raise malformed("The prompt ends in an answer. Remove that, or read the conversation with --chat-field.")
    if any(side[0]["role"] != "assistant" or side[: len(prompt)] == prompt for side in sides):
        count = _shared_count(sides)
        prompt, sides = _with_prompt(sides[0][:count], prompt), [side[count:] for side in sides]
    conversation = _completed(prompt, [message for side in sides for message in side], beside)
    if max(conversation.untrained, default=-1) >= conversation.prompt_count:
        raise malformed("An answer that is judged has the weight 0, but it is trained whole. Remove the weight.")
    conversation.rejected_count = len(sides[1]) if len(sides) > 1 else 0
    return conversation


def _transcript(value: Any, is_prompt: bool = False) -> list[Message]:
    """The messages of a text such as "Human: Hi\\n\\nAssistant: Hello". Any other value has none."""
    if not isinstance(value, str) or not _SPEAKER.match(value) or "\n\nAssistant:" not in value:
        return []
    pieces = _SPEAKER.split(value)[1:]
    messages = [{"role": usual_name(who), "content": text} for who, text in zip(pieces[::2], pieces[1::2], strict=True)]
    return messages[:-1] if is_prompt and not pieces[-1].strip() else messages


def _shared_count(sides: Sequence[list[Message]]) -> int:
    """How many messages of whole conversations are their prompt. What is left of each begins with an answer."""
    count = 0
    for number, turn in enumerate(zip(*sides, strict=False)):
        if all(message["role"] == "assistant" for message in turn):
            count = number
        if turn[0] != turn[-1]:
            break
    if not count or (len(sides) == 1 and count < len(sides[0]) - 1):
        fault = "The two sides do not answer one prompt" if len(sides) > 1 else "The last message answers no prompt"
        raise malformed(f"{fault}. Give whole conversations that end in their answers, or a --prompt-field.")
    return count


def _with_prompt(shared: list[Message], prompt: list[Message]) -> list[Message]:
    """The beginning of whole conversations, which must hold the prompt that stands beside them."""
    said = [text for each in shared for text in texts_of(each)]
    others = (each for each in prompt if each not in shared)
    lacking = [each for each in others if not any("".join(texts_of(each)).strip() in text for text in said)]
    if any(basic_role(each["role"]) != "system" for each in lacking):
        raise Refused(
            PART_LOST,
            "The answers are whole conversations, which do not hold the prompt beside them. To go by the conversations "
            "alone, leave out --prompt-field and give --ignore-field prompt.",
        )
    return lacking + shared


def is_text(value: Any) -> bool:
    """Whether a prompt or a completion is a text, and not messages. A CSV cell can hold either."""
    if not isinstance(value, str):
        return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    if not (start := _LIKE_MESSAGES.match(value)):
        return True
    try:
        found = json.loads(value)
    except (ValueError, RecursionError):  # Python's way of printing a list is refused later, with the cure.
        return start[1] == '"' or not re.search(r"'(role|from)': '(user|human|assistant|gpt|system)'", value)
    turns = found if isinstance(found, list) else [found]
    speakers = (isinstance(each, dict) and each.get("role", each.get("from")) for each in turns)
    return not all(isinstance(each, str) and basic_role(usual_name(each)) in ROLES for each in speakers)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def system_prompts(beside: Mapping[str, Any]) -> list[str]:
    found = []
    for name in ("system", "system_prompt"):
        value = beside.get(name) or ""
        if not isinstance(value, str | list):
            raise malformed(f"The field {name} is no text. Give a string. {_OR_IGNORE}")
        parts = value if isinstance(value, list) else [value]
        found.append("".join(_part(each, f"The field {name}")[1] for each in parts))
    return [text for text in dict.fromkeys(found) if text.strip()]


def _completed(prompt: list[Message], rest: list[Message], beside: Mapping[str, Any]) -> Conversation:
    """The conversation, with the system prompt, history, tools and variables from the record's other fields."""
    if prompt and beside:
        prompt = _history(beside.get("history")) + prompt
    messages = prompt + rest
    conversation = Conversation(messages, prompt_count=len(prompt))
    if beside:
        said = [text for each in messages if basic_role(each["role"]) == "system" for text in texts_of(each)]
        unsaid = [text for text in system_prompts(beside) if not any(text.strip() in each for each in said)]
        if unsaid:
            messages.insert(0, {"role": "system", "content": "\n\n".join(unsaid)})
            conversation.prompt_count += 1
        _add_tools_and_variables(conversation, beside)
    if max(map(len, messages)) > 2:
        conversation.untrained = frozenset(at for at, each in enumerate(messages) if each.pop("weight", 1) == 0)
    return conversation


def _add_tools_and_variables(conversation: Conversation, beside: Mapping[str, Any]) -> None:
    cure = f'Give an object such as {{"enable_thinking": false}}. {_OR_IGNORE}'
    variables = _parsed(beside.get("chat_template_kwargs") or {}, "The field chat_template_kwargs", cure) or {}
    if not isinstance(variables, dict):
        raise malformed(f"The field chat_template_kwargs is no object. {cure}")
    tools = _read_tools(beside.get("tools")) or _read_tools(variables.get("tools"))
    tools += [each for each in map(as_tool, _read_tools(beside.get("functions"))) if each not in map(as_tool, tools)]
    conversation.tools = tools or None  # For an empty list, Llama's templates would announce tools and list none.
    conversation.variables = {name: value for name, value in variables.items() if name not in SET_BY_TOKCORE}


def _history(value: Any) -> list[Message]:
    """Alpaca's earlier turns: pairs of a question and its answer."""
    cure = f'Give a list such as [["Hi", "Hello"]]. {_OR_IGNORE}'
    turns = _parsed(value or [], "The field history", cure) or []
    if isinstance(turns, list) and all(isinstance(each, list) and len(each) == 2 for each in turns):
        turns = [{"role": role, "content": pair[at]} for pair in turns for at, role in enumerate(("user", "assistant"))]
    if not isinstance(turns, list) or not all(isinstance(each, dict) for each in turns):
        raise malformed(f"The field history is no list of turns. {cure}")
    return _messages(turns, "history") if turns else []


def _side(value: Any, what: str, role: str) -> list[Message]:
    if is_text(value):
        return [{"role": role, "content": as_text(value)}]
    if isinstance(value, str):
        value = _parsed(value, f"The {what}", f"Give a string, or a list such as {_EXAMPLE}.")
    return _messages([value] if isinstance(value, dict) else value, what)


def _messages(value: Any, what: str) -> list[Message]:
    if isinstance(value, str):
        value = _parsed(value, f"The {what}", f"Give a list such as {_EXAMPLE}.")
    if not isinstance(value, list) or not value:
        raise malformed(f"The {what} is {'empty' if value in (None, []) else 'no list'}. Give one such as {_EXAMPLE}.")
    for each in value:  # Most conversations need no change, and no copy.
        if not (
            type(each) is dict and len(each) == 2 and type(each.get("content")) is str and each.get("role") in ROLES
        ):
            break
    else:
        return value
    messages: list[Message] = []
    for number, each in enumerate(value, 1):
        message, speaker = _message(each, f"Message {number} of the {what}")
        if speaker == "tool_call" and messages and _goes_on(messages[-1], message):
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    return messages


def _goes_on(last: Message, call: Message) -> bool:
    """Datasets with the role tool_call write an answer's text and each of its calls as separate messages."""
    is_bare = "tool_calls" in call and not any(map(call.get, ("content", *REASONING_FIELDS)))
    return is_bare and last["role"] == "assistant" and last.get("weight") == call.get("weight")


def _message(value: Any, where: str) -> tuple[Message, str]:
    """The message, and its role as it was written. An answer that is not to be learnt gets the weight 0."""
    cure = 'Give it a "role" and a "content", or a "from" and a "value".'
    value = _parsed(value, where, cure)
    if not isinstance(value, dict):
        raise malformed(f"{where} is no object. {cure}")
    message = _with_usual_keys({key: each for key, each in value.items() if each is not None})
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise malformed(f"{where} has no role. {cure}")
    speaker, message["role"] = message["role"].strip().lower(), usual_name(message["role"])
    if not _is_learnt(message, where):
        message["weight"] = 0
    if any(not isinstance(message.get(field, ""), str) for field in REASONING_FIELDS):
        raise malformed(f"{where} has reasoning that is no text. Give it as a string.")
    calls = _read_calls(message.get("tool_calls"), where) or _read_calls(message.get("function_call"), where)
    message.pop("function_call", None)
    if speaker in CALLERS and not calls:
        calls, message["content"] = _read_calls(message.get("content") or [None], where), ""
    if "content" in message:
        calls += _read_content(message, where)
    elif not calls and not any(field in message for field in REASONING_FIELDS):
        raise malformed(f"{where} has no content. {cure}")
    if calls:
        message["tool_calls"] = calls
    else:
        message.pop("tool_calls", None)  # Templates take the key alone for a call.
    return message, speaker


def _with_usual_keys(given: Message) -> Message:
    """With the role under "role", and the text under "content". An empty text gives way to one under another key."""
    content = next(filter(given.__contains__, _CONTENTS), "content")
    if given.get(content) == "":
        content = next((key for key in _CONTENTS if given.get(key) and isinstance(given[key], str)), content)
    names = {"role" if "role" in given else "from": "role", content: "content"}
    return {names.get(key, key): each for key, each in given.items() if key != "content" or key == content}


def _is_learnt(message: Message, where: str) -> bool:
    """Takes the weights off the message. They count only for an answer, since many datasets give every turn one."""
    weights = {key: message.pop(key) for key in _WEIGHTS if key in message}
    if message["role"] != "assistant":
        return True
    spelt = {key: str(weight).strip().lower().removesuffix(".0") for key, weight in weights.items()}
    for key, weight in spelt.items():
        if weight not in ("0", "false", "1", "true", "", "nan"):
            fault = f"{where} has the {key} {quoted(weights[key])}, but a token is trained or not"
            raise malformed(f"{fault}. Give 0 or 1.")
    return {"0", "false"}.isdisjoint(spelt.values())


def _read_content(message: Message, where: str) -> list[dict[str, Any]]:
    """Leaves only text in the content. It moves parts that are reasoning to their key, and returns the calls."""
    content = message["content"]
    has_parts = isinstance(content, list) and any(isinstance(part, dict) and _is_part(part) for part in content)
    if isinstance(content, str) or (basic_role(message["role"]) == "tool" and not has_parts):
        return []  # A tool may answer with any data.
    if not isinstance(content, list):
        raise malformed(f"{where} has content that is no text. Give a string, or a list of text parts.")
    others = ("reasoning", "thinking", "tool_call") if message["role"] == "assistant" else ()
    parts = [_part(each, where, others) for each in content]
    message["content"] = [{"type": "text", "text": text} for kind, text in parts if kind in _TEXT_PARTS] or ""
    if thoughts := [text for kind, text in parts if kind in ("reasoning", "thinking")]:
        message["reasoning_content"] = message.get("reasoning_content", "") + "".join(thoughts)
    return _read_calls([text for kind, text in parts if kind == "tool_call"], where)


def _is_part(part: dict[str, Any]) -> bool:
    kind = str(part.get("type")).removeprefix("input_").removeprefix("output_").removesuffix("_url")
    return "text" in part or "value" in part if kind == "text" else kind in ("image", "audio", "video")


def _part(part: Any, where: str, other_kinds: tuple[str, ...] = ()) -> tuple[str, str]:
    """Its type and its text."""
    part = part if isinstance(part, dict) else {"text": part}
    kind = part.get("type") or "text"
    text = next((part[key] for key in ("text", "value", "content", str(kind)) if part.get(key) is not None), None)
    if kind not in (*_TEXT_PARTS, *other_kinds) or not isinstance(text, str):
        raise malformed(
            f"{where} has a part of type {quoted(kind)} that is no text. Remove it: tokcore reads only text."
        )
    return kind, text


# Tools, and calls to them.


def _read_calls(calls: Any, where: str) -> list[dict[str, Any]]:
    cure = 'Give each call as {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}.'
    what, found = f"{where} has a tool call that", []
    for call in _items(calls, what, what, cure):
        if isinstance(call, dict) and not call.get("function"):  # Most templates need the outer object.
            outer = {key: call.pop(key) for key in ("id", "type") if key in call}
            call = {"type": "function"} | outer | {"function": call}
        function = call["function"] if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise malformed(f"{where} has a tool call with no name. {cure}")
        function["arguments"] = _arguments_of(function)
        found.append(call)
    return found


def _arguments_of(function: dict[str, Any]) -> Any:
    """A string that holds no JSON, such as a program for an interpreter, stays as it is."""
    name = next((name for name in ("arguments", "parameters", "args", "input") if name in function), "arguments")
    arguments = function.get(name) if name == "arguments" else function.pop(name)
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = _copied(json.loads(arguments), 0)
    return {} if arguments in (None, "") else arguments


def _read_tools(tools: Any) -> list[dict[str, Any]]:
    cure = f"Give a list of JSON schemas, one for each tool. {_OR_IGNORE}"
    tools = list(_items(tools, "The list of tools", "A tool", cure))
    if not all(isinstance(tool, dict) for tool in tools):
        raise malformed(f"A tool is no object. {cure}")
    return tools


def as_tool(schema: dict[str, Any]) -> dict[str, Any]:
    """A function's bare schema, inside the object that most templates expect."""
    return schema if "function" in schema else {"type": "function", "function": schema}


def _items(value: Any, what: str, what_each: str, cure: str) -> Iterator[Any]:
    """Those of a list, or a single one. The whole and each item may be a string of JSON."""
    value = _parsed(value or None, what, cure) or []
    for each in value if isinstance(value, list) else [value]:
        yield _parsed(each, what_each, cure) if isinstance(each, str) else each


def _parsed(value: Any, what: str, cure: str) -> Any:
    """A copy of a JSON value, which may be given as a string of JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise malformed(f"{what} is text that holds no JSON: {quoted(value)}. {cure}") from None
    return _copied(value, 0)


def _copied(value: Any, depth: int) -> Any:
    if depth > _DEEPEST:
        raise malformed(f"The conversation is nested over {_DEEPEST} levels deep. Flatten it.")
    if isinstance(value, dict):
        return {key: _copied(each, depth + 1) for key, each in value.items()}
    return [_copied(each, depth + 1) for each in value] if isinstance(value, list) else value
