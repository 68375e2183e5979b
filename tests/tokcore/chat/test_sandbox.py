import pytest

from tests.chats import CHATML, answer, chat_encoder, encode_one, marked, user
from tokcore.core.errors import TokcoreError

LOOP = "{% for i in range(99999) %}"
NS = "{% set ns = namespace(x='ab', y=[1], n=3) %}"
RUNAWAYS = {
    "loops": LOOP * 3 + "{% endfor %}" * 3,
    "filtered loops": LOOP + "{% for j in range(99999) if j < 0 %}{% endfor %}{% endfor %}",
    "writing": LOOP * 2 + "text" * 100 + "{% endfor %}" * 2,
    "recursion": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "branching": "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "a recursive loop": "{% for i in [1] recursive %}{{ loop([1]) }}{% endfor %}",
    "doubling a text": NS + LOOP + "{% set ns.x = ns.x + ns.x %}{% endfor %}",
    "doubling a content": NS
    + "{% set ns.x = messages[0].content %}"
    + LOOP
    + "{% set ns.x = ns.x + ns.x %}{% endfor %}",
    "joining": NS + LOOP + "{% set ns.x = ns.x ~ ns.x %}{% endfor %}",
    "doubling a block": NS + LOOP + "{% set ns.x %}{{ ns.x }}{{ ns.x }}{% endset %}{% endfor %}",
    "nesting a list": NS + LOOP + "{% set ns.y = [ns.y, ns.y] %}{% endfor %}{{ ns.y }}",
    "squaring": NS + LOOP + "{% set ns.n = ns.n * ns.n %}{% endfor %}",
    "a product": "{{ 'a' * 10**10 }}",
    "a power": "{{ 9 ** (9 ** 12) }}",
    "padding": "{{ 'a'.ljust(10**10) }}",
    "a filter": "{{ 'a'|center(10**10) }}",
    "a format": "{{ '%9999999999d' % 1 }}",
    "braces": "{{ '{:9999999999}'.format(1) }}",
    "replacing": "{{ ('a' * 10**5).replace('a', 'b' * 10**5) }}",
    "an indent": "{{ [1]|tojson(indent=10**10) }}",
    "slices": "{{ [1]|slice(10**10)|list }}",
}


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_runaway_template_is_stopped(name, monkeypatch):
    monkeypatch.setattr("tokcore.chat.meter._WORK", 1 << 23)  # To save time.
    with pytest.raises(TokcoreError, match="template was stopped"):
        encode_one(chat_encoder(RUNAWAYS[name], train_on="all"), [user("Q")])


@pytest.mark.parametrize(
    "template",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.json }}",
        "{{ messages.append(1) }}",
        "{{ messages[0].clear() }}",
        "{% include 'other' %}",
        "{{ lipsum() }}",
        "{% set ns = namespace(__html__=1) %}",
    ],
)
def test_a_template_reaches_nothing_beyond_its_variables(template):
    messages = [user("Q")]
    assert encode_one(chat_encoder(template, train_on="all"), messages).reason == "template_refused"
    assert messages == [user("Q")]


def test_the_limits_grow_with_the_conversation():
    looks_back = "{% for m in messages %}{% for other in messages[:loop.index] %}{% endfor %}{% endfor %}"
    encoder = chat_encoder(looks_back + CHATML.replace("m.content", "m.content.lstrip()"))
    assert sum(encode_one(encoder, [user("Q"), answer("a" * 10_000_000)])[1]) == 10_000_000 + len("<|im_end|>\n")
    assert marked(encode_one(encoder, [user("Q"), answer("A")] * 300)).count("«A<|im_end|>\n»") == 300
