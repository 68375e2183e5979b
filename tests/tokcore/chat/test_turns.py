"""Masks for templates of kinds that TRL's package lacks. « and » stand around what is trained."""

import pickle

import pytest

from tests.chats import CHATML, SMOL, TOOLS, answer, calls, chat_encoder, encode_one, marked, rows_of, system, user
from tokcore.chat.encoder import ChatEncoder
from tokcore.chat.messages import read_conversation, read_exchange
from tokcore.chat.settings import ChatSpec
from tokcore.core.errors import UsageError

TWO = [user("Q"), answer("Q"), user("R"), answer("B")]
PROMPT = "{% if add_generation_prompt %}assistant:{% endif %}"
TURN = "{{ m.role }}: {{ m.content }}</s>"
PLAIN = "{% for m in messages %}" + TURN + "{% endfor %}" + PROMPT
TAGGED = (
    "{% for m in messages %}{{ m.role }}{% if m.role == 'assistant' %}"
    "{% generation %}: {{ m.content }}{% endgeneration %}{% else %}: {{ m.content }}{% endif %}</s>{% endfor %}"
)
AS_PLAIN = "user: Q</s>assistant:« Q</s>»user: R</s>assistant:« B</s>»"


def shown(template, messages=TWO, tools=None, **chat):
    return marked(encode_one(chat_encoder(template, **chat), messages, tools))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN, AS_PLAIN),
        (PLAIN.replace("assistant:", "bot:"), AS_PLAIN),
        ("{% for m in messages %}" + TURN + "{% endfor %}", AS_PLAIN),
        ("{% for i in range(messages|length) %}{% set m = messages[i] %}" + TURN + "{% endfor %}" + PROMPT, AS_PLAIN),
        ("{% macro f(m) %}" + TURN + "{% endmacro %}{% for m in messages %}{{ f(m) }}{% endfor %}" + PROMPT, AS_PLAIN),
        ("{% set all %}{% for m in messages %}" + TURN + "{% endfor %}{% endset %}{{ all }}" + PROMPT, AS_PLAIN),
        (
            "{% for m in messages %}{% if m.role == 'user' %}[I] {{ m.content }} [/I]"
            "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}",
            "[I] Q [/I]« Q</s>»[I] R [/I]« B</s>»",
        ),
        (
            "{% for m in messages %}{% if m.role == 'user' %}U: {{ m.content }} A:"
            "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}",
            "U: Q A:« Q</s>»U: R A:« B</s>»",
        ),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% if not loop.last %}---{% endif %}{% endfor %}"
            + PROMPT.replace("ass", "---ass"),
            "user: Q</s>---assistant:« Q</s>»---user: R</s>---assistant:« B</s>»",
        ),
        (
            "{% for m in messages %}{% if not loop.first %}---{% endif %}" + TURN + "{% endfor %}"
            "{% if add_generation_prompt %}---assistant:{% endif %}",
            "user: Q</s>---assistant:« Q</s>»---user: R</s>---assistant:« B</s>»",
        ),
        (TAGGED, "user: Q</s>assistant«: Q»</s>user: R</s>assistant«: B»</s>"),
    ],
)
def test_turns_are_located(template, expected):
    assert shown(template) == expected


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN, "user: Q</s>assistant: Q</s>user: R</s>assistant:« B</s>»"),
        (TAGGED, "user: Q</s>assistant: Q</s>user: R</s>assistant«: B»</s>"),
    ],
)
def test_the_last_answer_or_the_completion_is_trained_alone(template, expected):
    assert shown(template, train_on="last") == expected
    assert shown(template, [*TWO, user("S")], train_on="last") == expected + "user: S</s>"
    assert marked(rows_of(chat_encoder(template).encode([read_exchange(TWO[:3], TWO[3:])]))[0]) == expected


def test_everything_is_trained_or_nothing():
    assert shown(PLAIN, TWO[:2], train_on="all") == "«user: Q</s>assistant: Q</s>»"
    assert shown(PLAIN, TWO[:1]) == shown(PLAIN, TWO[:1], train_on="last") == "user: Q</s>"


def test_a_default_system_prompt_is_no_part_of_a_first_answer():
    template = PLAIN.replace("%}", "%}{% if loop.first %}system: Be the assistant.</s>{% endif %}", 1)
    assert shown(template, [answer("A")]) == "system: Be the assistant.</s>assistant:« A</s>»"


def test_a_thought_that_the_prompt_opens_is_trained_from_there():
    template = CHATML.replace("assistant\n{% endif", "assistant\n<think>{% endif")
    rows = [shown(template, [user("Q"), answer(text)]).partition("assistant\n")[2] for text in ("<think>T", "A")]
    assert rows == ["<think>«T<|im_end|>\n»", "«A<|im_end|>\n»"]


def test_a_real_thought_is_trained_whole_where_the_prompt_has_an_empty_one():
    template = CHATML.replace("assistant\n{% endif", "assistant\n<think></think>{% endif")
    texts = ("<think>T</think>A", "<think></think>A")
    rows = [shown(template, [user("Q"), answer(text)]).partition("assistant\n")[2] for text in texts]
    assert rows == ["«<think>T</think>A<|im_end|>\n»", "<think></think>«A<|im_end|>\n»"]


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages|tojson }}",
        "{{ messages|map(attribute='content')|join(' ') }} ({{ messages|length }})",
        "{% for pair in messages|batch(2) %}{{ pair[0].content }} {{ pair[1].content }}{% endfor %}.",
        PLAIN + "{% for m in messages %}{{ m.content }}{% endfor %}",
    ],
)
def test_what_cannot_be_located_is_refused(template):
    refusal = encode_one(chat_encoder(template), TWO)
    assert refusal.reason == "turns_not_located"
    assert "generation" in refusal.detail
    assert set(encode_one(chat_encoder(template, train_on="all"), TWO)[1]) == {1}


def test_a_refusal_leaves_the_other_rows_alone():
    encoder = chat_encoder("{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}" + PLAIN)
    encoded = encoder.encode([read_conversation(each) for each in (TWO, [system("S"), *TWO], TWO)])
    first, refusal, last = rows_of(encoded)
    assert marked(first) == marked(last) == AS_PLAIN
    assert (refusal.reason, encoded.ids.lengths[1]) == ("template_refused", 0)
    assert "No system" in refusal.detail
    assert rows_of(encoder.encode([])) == []


def test_parts_are_joined_for_a_template_that_would_print_the_list():
    assert shown(PLAIN, [user(["a", "b"]), answer(["c"])]) == "user: ab</s>assistant:« c</s>»"


def test_a_template_that_reads_one_part_gets_all_the_text_in_it():
    template = PLAIN.replace("m.content", "m.content[0].text")
    assert shown(template, [user(["a", "b"]), answer("c")]) == "user: ab</s>assistant:« c</s>»"


def test_half_a_character_is_replaced():
    assert shown(PLAIN, [user("\ud800"), answer("é\udc00")]) == "user: \ufffd</s>assistant:« é\ufffd</s>»"


def test_tools_choose_the_template():
    plain = chat_encoder(PLAIN)
    chat = ChatSpec({"default": PLAIN, "tool_use": "{{ tools[0].function.name }} " + PLAIN})
    encoder = pickle.loads(pickle.dumps(ChatEncoder(plain.spec, plain.options, chat)))
    assert marked(encode_one(encoder, TWO)) == AS_PLAIN
    assert (
        marked(encode_one(encoder, [user("Q"), calls(content="A")], TOOLS)) == "weather user: Q</s>assistant:« A</s>»"
    )


def test_variables_and_the_date_reach_the_template():
    template = "{{ bos_token }}{{ mood }} {{ strftime_now('%a %d %b %Y') }} {{ dict.fromkeys('ab', 1) }}" + PLAIN
    found = shown(template, TWO[:1], train_on="all", variables={"mood": 3}, date="2024-07-26")
    assert found == "«<s>3 Fri 26 Jul 2024 {'a': 1, 'b': 1}user: Q</s>»"


@pytest.mark.parametrize("template", [PLAIN, TAGGED])
@pytest.mark.parametrize("first", [answer("Q", weight=0), answer(" ")])
def test_an_answer_that_is_marked_or_empty_has_no_loss(template, first):
    messages, header = [TWO[0], first, *TWO[2:]], "assistant" + ":" * (template is PLAIN)
    assert shown(template, messages).startswith(f"user: Q</s>assistant: {first['content']}</s>user: R</s>{header}«")
    assert shown(template, messages, train_on="all").startswith(f"«user: Q</s>{header}»")
    assert shown(template, messages, train_on="all").endswith("user: R</s>assistant: B</s>»")


def test_joined_answers_of_which_one_is_marked_are_refused():
    joins = "{% for role, run in [('user', messages[:1]), ('assistant', messages[1:])] %}{{ role }}:"
    template = joins + " {{ run|join(attribute='content') }}</s>{% endfor %}" + PROMPT
    messages = [user("Q"), answer("A", weight=0), answer("B")]
    assert encode_one(chat_encoder(template), messages).reason == "turns_not_located"


def test_a_records_own_switch_changes_where_its_answer_begins():
    empty = "{{ '<think></think>' if enable_thinking is false }}"
    template = CHATML.replace("+ m.content", "+ ('<think></think>' if enable_thinking is false else '') + m.content")
    encoder = chat_encoder(template.replace("assistant\n{% endif", "assistant\n" + empty + "{% endif"))
    records = [read_conversation(TWO[:2], {"chat_template_kwargs": {"enable_thinking": on}}) for on in (False, True)]
    rows = [marked(row).partition("assistant\n")[2] for row in rows_of(encoder.encode(records))]
    assert rows == ["<think></think>«Q<|im_end|>\n»", "«Q<|im_end|>\n»"]


@pytest.mark.parametrize(
    ("template", "chat", "message"),
    [
        ("\n{% if %}", {}, "does not compile.*line 2"),
        (PLAIN, {"variables": {"messages": 1}}, "set by tokcore"),
        ("{{ enable_thinking }}", {"variables": {"enable_thinkng": 1}}, "Did you mean enable_thinking"),
        (PLAIN, {"date": "today"}, "cannot be read"),
        ("{{ eos_token }}", {"tokenizer": SMOL}, "'</s>', which is not a token"),
        (PLAIN, {"tokenizer": "elmo"}, "cannot tokenize conversations"),
    ],
)
def test_bad_settings_are_named(template, chat, message):
    with pytest.raises(UsageError, match=message):
        chat_encoder(template, **chat)
