"""Every part of a conversation is rendered, or the record is refused with the cause."""

import pytest

from tests.chats import CHATML, SMOL, TOOLS, answer, calls, chat_encoder, encode_one, marked, result, system, user
from tokcore.chat.messages import read_conversation

WRITES = {
    "content": "{{ m.content }}",
    "reasoning": "{{ m.reasoning_content }}",
    "calls": "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments|tojson }}{% endfor %}",
}
LOOP, TOOL_LIST = "{% for m in messages %}", "{{ tools|tojson if tools }}"
WHOLE = TOOL_LIST + LOOP + "{{ m.role }}:" + "".join(WRITES.values()) + "</s>{% endfor %}"
# Every text is also in another part, so that no search for it could notice its loss.
MESSAGES = [
    system("Oslo"),
    user("weather Oslo"),
    calls("Oslo", "Oslo"),
    result("Oslo"),
    answer("Oslo", thinking="Oslo"),
]
LAST_THOUGHT = "{{ m.content.split('</think>')[-1] }}"


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        (TOOL_LIST, "", "the tools."),
        (LOOP, "{% for m in messages if m.role != 'system' %}", "the system prompt of message 1"),
        (LOOP, "{% for m in messages if m.role != 'tool' %}", "the tool's result of message 4"),
        (LOOP, "{% for m in messages if m.role != 'user' %}", "the text of message 2"),
        (WRITES["reasoning"], "", "the reasoning of message 5"),
        (WRITES["calls"], "", "the tool call of message 3"),
        ("m.tool_calls or []", "(m.tool_calls or [])[:1]", "the tool call of message 3"),
        ("{{ c.function.arguments|tojson }}", "", "the tool call of message 3"),
    ],
)
@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_a_part_that_is_never_written_is_named(old, new, lost, train_on):
    assert marked(encode_one(chat_encoder(WHOLE, train_on=train_on), MESSAGES, TOOLS)).count("Oslo") == 7
    refusal = encode_one(chat_encoder(WHOLE.replace(old, new), train_on=train_on), MESSAGES, TOOLS)
    assert refusal.reason == "part_not_rendered" and f"leaves out {lost}" in str(refusal)


@pytest.mark.parametrize("content", ["m.content[:20]", "m.content.split('\\n')[0]", "m.content.replace('second', '')"])
def test_a_text_that_is_cut_is_refused(content):
    messages = [user("A first line, which is long.\nAnd a second."), answer("Yes.")]
    assert "the text of message 1" in str(encode_one(chat_encoder(CHATML.replace("m.content", content)), messages))


@pytest.mark.parametrize(
    "content",
    ["m.content|tojson", "m.content|tojson(ensure_ascii=true)", "m.content|upper", "m.content|indent", "m.content|e"],
)
def test_a_text_that_is_only_written_differently_is_whole(content):
    messages = [user('Köln\n"and" <Oslo>\t🙂中文'), answer("Ja")]
    assert "«" in marked(encode_one(chat_encoder(WHOLE.replace("m.content", content)), messages))


def test_a_template_that_needs_the_real_texts_is_checked_by_counting():
    strict = "{{ raise_exception('No greeting') if messages[1].content != 'weather Oslo' }}" + WHOLE
    assert "«" in marked(encode_one(chat_encoder(strict, train_on="all"), MESSAGES, TOOLS))
    without_results = strict.replace(LOOP, "{% for m in messages if m.role != 'tool' %}")
    assert encode_one(chat_encoder(without_results, train_on="all"), MESSAGES, TOOLS).reason == "part_not_rendered"


def test_earlier_thoughts_are_counted_and_the_last_must_be_allowed():
    template, thinking = WHOLE.replace(WRITES["content"], LAST_THOUGHT), answer("<think>4</think>4")
    earlier = read_conversation([user("Q"), thinking, user("R"), answer("<think>So.</think>"), user("S"), answer("5")])
    encoded = chat_encoder(template).encode([earlier])
    assert encoded.left_out == {0: {"reasoning": 2}}
    assert marked(encode_one(chat_encoder(template), earlier.messages)).count("«") == 2  # Nothing is left of one.
    assert "--allow-loss reasoning" in str(encode_one(chat_encoder(template), [user("Q"), thinking]))
    allowed = chat_encoder(template, allow_loss=("reasoning",)).encode([read_conversation([user("Q"), thinking])])
    assert (allowed.refused, allowed.left_out) == ({}, {0: {"reasoning": 1}})


def test_a_variable_that_holds_text_must_be_read():
    def outcome(template, variables):
        return chat_encoder(template).encode([read_conversation(MESSAGES[:2], {"chat_template_kwargs": variables})])

    assert not outcome(WHOLE, {"enable_thinking": False, "effort": "low", "more_tools": []}).refused
    assert not outcome("{{ orders }}" + WHOLE, {"orders": "Be brief."}).refused
    assert "chat_template_kwargs" in str(outcome(WHOLE, {"orders": "Be brief."}).refused[0])


def test_a_role_is_mapped_unless_the_template_tests_for_it():
    messages = [{"role": "developer", "content": "S"}, {"role": "function", "content": "R"}]
    knows = "{% if messages[0]['role'] in ['developer'] and messages[0].type != 'function' %}{% endif %}" + WHOLE
    assert marked(encode_one(chat_encoder(WHOLE), messages)) == "system:S</s>tool:R</s>"
    assert marked(encode_one(chat_encoder(knows), messages)) == "developer:S</s>tool:R</s>"


def test_a_call_outside_the_tags_is_refused():
    tagged = WHOLE.replace(WRITES["content"], "{% generation %}{{ m.content }}{% endgeneration %}")
    assert "outside its {% generation %} tags" in str(encode_one(chat_encoder(tagged), MESSAGES, TOOLS))


@pytest.mark.parametrize("train_on", ["assistant", "last", "all"])
@pytest.mark.parametrize(
    "template", [CHATML.replace("<|im_end|>", ""), LOOP + "### {{ m.role }}\n{{ m.content }}\n{% endfor %}"]
)
def test_an_answer_with_no_end_token_is_refused(template, train_on):
    encoder = chat_encoder(template, SMOL, train_on=train_on, special_tokens={})
    for text in ("A", "A<|im_end|>"):
        assert encode_one(encoder, [user("Q"), answer(text)]).reason == "no_end_token"


def test_an_end_token_just_after_the_tags_is_trained():
    tagged = "{% generation %}{{ m.content }}{% endgeneration %}"
    body = "{% if m.role == 'assistant' %}" + tagged + "{% else %}{{ m.content }}{% endif %}"
    encoder = chat_encoder(LOOP + "<|im_start|>" + body + "<|im_end|>{% endfor %}", SMOL, special_tokens={})
    ids, mask = encode_one(encoder, [user("Q"), answer("A"), user("R")])
    assert (ids[3::2], mask) == ([1, 2, ids[7]], [0, 0, 0, 0, 1, 1, 0, 0, 0])
