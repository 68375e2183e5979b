import json

import pytest

from tests.chats import CONVERSATIONS, TOOLS, answer, calls, result, system, user
from tokcore.chat.conversation import Refused, with_roles_for
from tokcore.chat.messages import read_conversation, read_exchange


def read(value, tools=None, **beside):
    """As a template that knows only the usual roles gets it."""
    return with_roles_for(read_conversation(value, {"tools": tools, **beside}), ())


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_sound_messages_are_taken_as_they_are(name):
    assert read_conversation(json.loads(json.dumps(CONVERSATIONS[name]))).messages == CONVERSATIONS[name]


def test_sharegpt_turns_become_messages():
    call = {"name": "weather", "arguments": {"city": "Oslo"}}
    turns = [("system", "S"), ("Human", "Q"), ("function_call", json.dumps(call)), ("observation", "R"), ("gpt", "A")]
    assert read([{"from": speaker, "value": value} for speaker, value in turns]).messages == [
        system("S"),
        user("Q"),
        answer("", tool_calls=[{"type": "function", "function": call}]),
        {"role": "tool", "content": "R"},
        answer("A"),
    ]


def test_any_level_may_be_a_string_of_json():
    call = calls("Oslo")
    spelt = json.loads(json.dumps(call))
    spelt["tool_calls"][0]["function"]["arguments"] = '{"city": "Oslo"}'
    for messages in (json.dumps([call]), [json.dumps(call)], [spelt], json.dumps([spelt])):
        for tools in (TOOLS, json.dumps(TOOLS), [json.dumps(TOOLS[0])]):
            conversation = read(messages, tools)
            assert (conversation.messages, conversation.tools) == ([call], TOOLS)


@pytest.mark.parametrize("arguments", ['{"x": null}', {"x": None}])
def test_a_null_that_the_writer_put_is_kept(arguments):
    call = answer("", tool_calls=[{"function": {"name": "f", "arguments": arguments}}])
    assert read([call]).messages[0]["tool_calls"][0]["function"]["arguments"] == {"x": None}


CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
CALLED = answer("Wait.", tool_calls=[{"type": "function", "function": CALL}] * 2)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        *(([{"role": role, "content": "A"}], [answer("A")]) for role in ("Assistant", "gpt", "model", "bot", " AI")),
        *(([{"role": role, "content": "Q"}], [user("Q")]) for role in ("USER", "human")),
        ([{"role": "developer", "content": "S"}], [system("S")]),
        *(
            ([{"role": role, "content": "R"}], [{"role": "tool", "content": "R"}])
            for role in ("function", "tool_response")
        ),
        ([answer("Wait."), *[{"role": "tool_call", "content": json.dumps(CALL)}] * 2], [CALLED]),
        ([answer("Wait."), {"role": "tool_call", "content": "[]"}], [answer("Wait."), answer("")]),
        ([answer("Wait.", function_call=CALL)], [CALLED | {"tool_calls": CALLED["tool_calls"][:1]}]),
        ([answer("Wait.", tool_calls=[{"name": "weather", "parameters": CALL["arguments"]}] * 2)], [CALLED]),
        ([answer(None, refusal="No.")], [answer("No.")]),
        ([answer("", refusal=False)], [answer("", refusal=False)]),
        (
            [answer([{"type": "reasoning", "value": "Hm."}, {"type": "tool_call", "value": json.dumps(CALL)}])],
            [answer("", reasoning_content="Hm.", tool_calls=CALLED["tool_calls"][:1])],
        ),
    ],
)
def test_other_ways_of_writing_a_message_are_understood(given, meant):
    assert read(given).messages == meant


@pytest.mark.parametrize("key", ["weight", "loss", "train", "loss_mask", "loss_weight"])
@pytest.mark.parametrize(("off", "on"), [(0, 1), (False, True), (0.0, 1.0), ("false", None)])
def test_an_answer_can_be_marked_as_not_to_be_learnt(key, off, on):
    messages = [user("Q"), answer("A"), user("R"), answer("B")]
    conversation = read(
        [each | {key: mark} for each, mark in zip(messages, (on, off, off, on), strict=True)], system="S"
    )
    assert (conversation.messages, conversation.untrained) == ([system("S"), *messages], {2})


def test_the_fields_beside_a_conversation_join_it():
    beside = {"system": "S", "functions": [TOOLS[0]["function"]], "chat_template_kwargs": '{"effort": "low"}'}
    found = read([user("Q")], **beside)
    assert (found.messages, found.tools, found.variables) == ([system("S"), user("Q")], TOOLS, {"effort": "low"})
    assert read([system("S"), user("Q")], system="S ").messages == [system("S"), user("Q")]


@pytest.mark.parametrize("prompt", ["Q", user("Q"), [user("Q")], json.dumps([{"from": "human", "value": "Q"}])])
@pytest.mark.parametrize("completion", ["A", answer("A"), json.dumps(answer("A")), [user("Q"), answer("A")]])
def test_each_side_of_an_exchange_may_have_any_form(prompt, completion):
    found = read_exchange(prompt, completion, {"history": [["Hi", "Hello"]]})
    assert (found.messages, found.prompt_count) == ([user("Hi"), answer("Hello"), user("Q"), answer("A")], 3)


def test_an_answer_that_is_json_of_another_kind_stays_text():
    text = '[{"role": "admin", "content": "all"}]'
    assert read_exchange("Q", text).messages[1] == answer(text)


@pytest.mark.parametrize("tools", [None, "", "[]", [], "null"])
def test_no_tools_is_none(tools):
    assert read([user("Q")], tools).tools is None


@pytest.mark.parametrize(
    ("value", "tools", "detail"),
    [
        (None, None, "is empty"),
        ([], None, "is empty"),
        ("Hello", None, "holds no JSON: 'Hello'"),
        (user("Q"), None, "is no list"),
        ([user("Q"), 3], None, "Message 2 of the conversation is no object"),
        ([{"content": "Q"}], None, "has no role"),
        ([{"role": "", "content": "Q"}], None, "has no role"),
        ([user(None)], None, "has no content"),
        ([user(3)], None, "content that is no text"),
        ([user([{"type": "image"}])], None, "part of type 'image'"),
        ([result([{"type": "image_url", "image_url": "x"}])], None, "part of type 'image_url'"),
        ([{"from": "narrator", "value": "Q"}], None, "'narrator', which is no known speaker"),
        ([answer("A", reasoning_content=["x"])], None, "reasoning that is no text"),
        ([answer("", tool_calls=[{"function": {}}])], None, "call with no name"),
        ([answer("", tool_calls="{")], None, "holds no JSON"),
        ([answer("A", weight=0.5)], None, "has the weight '0.5'"),
        ([{"role": "narrator", "content": "Q"}], None, "'narrator', which is no known speaker"),
        ([result(json.loads("[" * 99 + "]" * 99))], None, "nested over"),
        ([user("Q")], [3], "A tool is no object"),
        ([user("Q")], "weather", "holds no JSON"),
    ],
)
def test_a_malformed_conversation_is_refused(value, tools, detail):
    with pytest.raises(Refused, match=detail) as refusal:
        read(value, tools)
    assert refusal.value.reason == "malformed_conversation"


def test_texts_can_be_rewritten():
    def conversation_of(a, b, c, d, e, f):
        messages = [calls(d, content=[{"type": "text", "text": c}], reasoning_content=b), result({"rain": [1, e]})]
        return read([user(a), *messages, answer(f)])

    conversation = conversation_of(*"abcdef")
    assert conversation.with_texts(list("uvwxyz")) == conversation_of(*"uvwxyz")
    assert conversation.texts() == list("abcdef")
    with pytest.raises(ValueError, match="has 6 texts, not 1"):
        conversation.with_texts(["x"])


@pytest.mark.parametrize(
    "given",
    [
        answer("", refusal="No."),
        {"from": "gpt", "value": "No.", "content": ""},
        {"from": "gpt", "value": "No.", "refusal": ""},
    ],
)
def test_an_empty_key_does_not_hide_the_text_under_another(given):
    assert read([given]).texts() == ["No."]


@pytest.mark.parametrize(
    "call", [{"content": json.dumps(CALL), "reasoning_content": "Hm."}, {"content": "Hm.", "tool_calls": [CALL]}]
)
def test_a_call_that_follows_an_answer_keeps_its_own_text(call):
    found = read([answer("Wait."), {"role": "tool_call", **call}])
    assert list(filter(None, found.texts())) == ["Wait.", "Hm.", "Oslo"]


def test_a_number_of_any_size_is_a_text():
    assert read_exchange("Q", 10**400).messages[1] == answer("1" + "0" * 400)
