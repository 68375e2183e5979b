"""The quick path must give what rendering each conversation gives."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import Environment

from tests.chats import CHATML, answer, chat_encoder, encode_one, marked, user
from tokcore.chat.losses import Losses, Outcome
from tokcore.chat.template import Template

TEXTS = st.lists(st.sampled_from(["a", "7", " ", "\n", "\x1c", "é", "<think>", "70519191507"]), max_size=4).map("".join)
PASSING = ["m.content", "m.content|trim", "m['content'].strip()", "(m.content if m.content is string else 'x')"]
READING = [
    "m.content|upper",
    "m.content[:2]",
    "m.content.lstrip()",
    "m.content.strip('a')",
    "(' ' + m.content)|trim",
    "(m.content ~ '')[:2]",
    "m.content|length|string",
    "m.content|int|string",
    "m.content|tojson",
    "[m.content]|string",
    "('%.1s' % m.content)",
    "('x' if 'a' in m.content else m.content)",
    "('x' if m.content in ['a', '7'] else m.content)",
    "('x' if m.content == 'a' else m.content)",
    "('x' if m.content > '7' else m.content)",
    "('x' if m.content is sequence else m.content)",
    "{'a': 'x'}.get(m.content, m.content)",
    "(namespace(a='x')[m.content] or m.content)",
]


@pytest.mark.parametrize("expression", PASSING + READING)
def test_a_template_gives_its_own_text_whether_or_not_it_reads_the_contents(expression, monkeypatch):
    monkeypatch.setattr(Losses, "check", lambda *_: Outcome(Counter(), frozenset()))  # Many of these lose text.
    template = CHATML.replace("m.content", expression)
    jinja = Environment()
    jinja.filters["tojson"] = json.dumps
    encoder, plain = chat_encoder(template, train_on="all"), jinja.from_string(template)
    for text in ("a", "7", " a7a\n", " "):
        messages = [user(text), answer("b")]
        assert marked(encode_one(encoder, messages)) == f"«{plain.render(messages=messages)}»"


@pytest.mark.parametrize("expression", PASSING)
def test_a_form_is_rendered_once_and_masks_as_a_full_rendering_does(expression, monkeypatch):
    encoder = chat_encoder(CHATML.replace("m.content", expression))

    @given(st.lists(st.tuples(st.sampled_from([user, answer]), TEXTS), min_size=1, max_size=4))
    @settings(max_examples=40)
    def check(turns):
        messages = [role(text) for role, text in turns]
        assert encode_one(encoder, messages) == encode_one(encoder, [each | {"id": 1} for each in messages])

    check()
    encode_one(encoder, [user("a"), answer("b")])
    monkeypatch.delattr(Template, "render")
    assert marked(encode_one(encoder, [user("c"), answer("d")])).endswith(
        "c<|im_end|>\n<|im_start|>assistant\n«d<|im_end|>\n»"
    )
