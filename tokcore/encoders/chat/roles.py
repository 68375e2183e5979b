"""The names that datasets give the roles."""

from collections.abc import Collection

from tokcore.encoders.chat.conversation import Conversation
from tokcore.encoders.chat.refusals import malformed, quoted

ROLES = ("system", "user", "assistant", "tool")
CALLERS = ("function_call", "tool_call")  # An assistant whose content is a call.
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


def usual_name(role: str) -> str:
    folded = role.strip().lower()
    return _SPEAKERS.get(folded, folded if folded in ROLES or folded in _STAND_INS else role)


def basic_role(role: str) -> str:
    return _STAND_INS.get(role, role)


def with_roles_for(conversation: Conversation, known: Collection[str]) -> Conversation:
    """`known` are the roles that a template tests for. Many write any role, but no model has learnt those."""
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
