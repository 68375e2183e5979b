"""Random conversations through every template of TRL's: each is rendered whole with the right mask, or is refused.

Every part is a word that no other has, so transformers' own rendering shows which parts a template writes.
"""

import json
import random
from collections import Counter
from itertools import count

import pytest

from tests.chats import rows_of
from tests.judged.test_chat_templates import NEED_PARTS, stretches, with_parts
from tests.judged.trl_templates import SOURCES, encoder_for, judge_for, write_tokenizer
from tokcore.chat.conversation import Refused
from tokcore.chat.messages import read_conversation

CONVERSATIONS_A_TEMPLATE = 25
ODD_ROLES = {"user": ["Human", "human"], "assistant": ["Assistant", "gpt", "model", "bot"], "tool": ["tool_response"]}


class Case:
    """One conversation, both as a dataset might hold it and as transformers takes it."""

    def __init__(self, rng):
        self._rng, self._numbers = rng, count()
        self.plain, self.saved, self.beside, self.tools = [], [], {}, None
        self.trained, self.untrained, self.thoughts, self.expendable = [], [], [], []
        if rng.random() < 0.4:
            self._add({"role": "system", "content": self._word(self.untrained)})
            if rng.random() < 0.5:
                self.beside["system"] = self.saved.pop()["content"]
        if rng.random() < 0.35:
            schema = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": ["x"]}
            function = {"name": "look", "description": self._word(self.untrained), "parameters": schema}
            self.tools = [{"type": "function", "function": function}]
            self.beside |= rng.choice(
                [{"tools": self.tools}, {"tools": json.dumps(self.tools)}, {"functions": [function]}]
            )
        for _ in range(rng.randint(1, 3)):
            self._add({"role": "user", "content": self._word(self.untrained)})
            if self.tools and rng.random() < 0.6:
                for call in self._answer(calls=rng.choice([1, 1, 2])):
                    self._add(
                        {"role": "tool", "name": "look", "tool_call_id": call, "content": self._word(self.untrained)}
                    )
            self._answer(calls=0)

    def _word(self, among):
        among.append(f"zq{next(self._numbers)}qz")
        return among[-1]

    def _answer(self, calls):
        rng, weight = self._rng, int(self._rng.random() > 0.2)
        side = self.trained if weight else self.untrained
        message = {"role": "assistant", "content": self._word(side) if not calls or rng.random() < 0.2 else ""}
        self.expendable += self.thoughts
        self.thoughts = []
        if rng.random() < 0.25:
            self.thoughts.append(thought := self._word(side))
            inline = {"content": f"<think>\n{thought}\n</think>\n\n{message['content']}"}
            message |= rng.choice([inline, {"reasoning_content": thought, "thinking": thought}])
        ids = [f"call{next(self._numbers):05}" for _ in range(calls)]
        if calls:
            functions = [{"name": "look", "arguments": {"x": self._word(side)}} for _ in ids]
            message["tool_calls"] = [
                {"type": "function", "id": i, "function": f} for i, f in zip(ids, functions, strict=True)
            ]
        self._add(
            message, {rng.choice(["weight", "loss", "train"]): weight} if not weight or rng.random() < 0.3 else {}
        )
        return ids

    def _add(self, message, marks=None):
        self.plain.append(message)
        role = self._rng.choice([message["role"], *ODD_ROLES.get(message["role"], ())])
        self.saved.append(json.loads(json.dumps(message)) | {"role": role} | (marks or {}))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def rendered_by_transformers(tokenizer, name, case):
    messages = with_parts(case.plain) if name.removesuffix("_training") in NEED_PARTS else case.plain
    try:
        return judge_for(tokenizer).apply_chat_template(
            messages, case.tools, chat_template=SOURCES[name], tokenize=False
        )
    except Exception:
        return ""


@pytest.mark.parametrize("name", SOURCES)
def test_a_conversation_is_whole_and_rightly_masked_or_refused(tokenizer, name):
    rng = random.Random(name)
    cases = [Case(rng) for _ in range(CONVERSATIONS_A_TEMPLATE)]
    encoded = encoder_for(SOURCES[name], tokenizer).encode(
        [read_conversation(each.saved, each.beside) for each in cases]
    )
    fates = Counter()
    for number, (case, row) in enumerate(zip(cases, rows_of(encoded), strict=True)):
        theirs, needed = (
            rendered_by_transformers(tokenizer, name, case),
            {*case.trained, *case.untrained} - {*case.expendable},
        )
        is_whole = all(word in theirs for word in needed)
        fates[row.reason if isinstance(row, Refused) else "written"] += 1
        if isinstance(row, Refused):
            assert not is_whole or (row.reason == "no_end_token" and name.startswith("glm")), (row, case.saved)
            continue
        ids, mask = row
        text = judge_for(tokenizer).decode(ids)
        trained, untrained = (stretches(tokenizer, ids, [each == side for each in mask]) for side in (1, 0))
        assert all(word in text for word in needed), case.saved
        assert not is_whole or text == theirs, case.saved
        # A template's own tags may leave a thought untrained, where its generation prompt holds an empty one.
        excused = {*case.thoughts, *case.expendable} if "endgeneration" in SOURCES[name] else set()
        assert [word for word in set(case.trained) - excused if word in "".join(untrained)] == [], (trained, case.saved)
        assert [word for word in case.untrained if word in "".join(trained)] == [], (trained, case.saved)
        assert encoded.left_out.get(number, {}).get("reasoning", 0) == sum(word not in text for word in case.expendable)
        assert not trained or trained[-1].rstrip().endswith((">", "]")), trained
    assert fates["written"] or fates["no_end_token"], fates
