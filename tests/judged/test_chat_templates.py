"""Every chat template in TRL's package: ids against transformers, and masks against TRL's twin with generation tags."""

import json
import re
from itertools import groupby

import pytest

from tests.chats import CONVERSATIONS, encode_one, tools_for
from tests.judged.trl_templates import NAMES, SOURCES, encoder_for, judge_for, twin_of, write_tokenizer
from tokcore.chat.conversation import Refused

# Made for images. They fail at a string or write nothing for it, so tokcore gives them text parts.
NEED_PARTS = {"idefics2", "idefics3", "llava_next", "smolvlm"}

# What tokcore trains on purpose and the twin does not. The twin never trains more than tokcore.
TRAINED_BEYOND_THE_TWIN = {
    # The generation prompt ends in "<think>\n", and an empty thought goes on with "\n". The two newlines are one token.
    # The model has to write a part of it, so tokcore trains it, like any token that overlaps an answer.
    **dict.fromkeys(("qwen3_5_think", "qwen3_6", "qwen3_8", "qwen3_thinking_2507"), r"\n\n"),
    # The twin masks any thought, since the generation prompt holds an empty one. tokcore trains what the data has.
    "qwen3_5_nothink": r"<think>\n[\w. ]+\n</think>\n\n",
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def judged(tokenizer, source, messages):
    """The ids and the mask from transformers, or None if the template fails."""
    how = {"tools": tools_for(messages), "return_assistant_tokens_mask": "endgeneration" in source}
    try:
        found = judge_for(tokenizer).apply_chat_template(messages, chat_template=source, **how)
    except Exception:
        return None
    return found["input_ids"], found.get("assistant_masks")


def with_parts(messages):
    return [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]


def with_arguments_as_text(messages):
    """DeepSeek's templates break down at any other form."""
    messages = json.loads(json.dumps(messages))
    for call in (call for each in messages for call in each.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return messages


def stretches(tokenizer, ids, marks):
    runs = groupby(zip(ids, marks, strict=True), key=lambda pair: pair[1])
    return [judge_for(tokenizer).decode([each for each, _ in run]) for is_marked, run in runs if is_marked]


@pytest.mark.parametrize("name", NAMES)
def test_ids_and_masks(tokenizer, name):
    source, encoder, taken = SOURCES[name], encoder_for(SOURCES[name], tokenizer), []
    # A template's own tags are honoured, even where TRL's twin has moved them.
    twin = source if "endgeneration" in source else twin_of(name)
    for case, messages in CONVERSATIONS.items():
        row = encode_one(encoder, messages, tools_for(messages))
        given = with_parts(messages) if name in NEED_PARTS else messages
        theirs = judged(tokenizer, source, given)
        if not theirs and name.startswith("deepseek"):
            theirs = judged(tokenizer, source, with_arguments_as_text(given))
        if not theirs:
            assert isinstance(row, Refused), case
            assert row.reason in ("template_refused", "part_not_rendered"), case
            continue
        if isinstance(row, Refused):
            assert is_rightly_refused(row, name, messages, judge_for(tokenizer).decode(theirs[0])), (case, row)
            continue
        ids, mask = row
        assert ids == theirs[0], case
        taken.append(case)
        tagged = theirs if twin is source else twin and judged(tokenizer, twin, given)
        if tagged and tagged[0] == ids:
            untrained = stretches(tokenizer, ids, [b > a for a, b in zip(mask, tagged[1], strict=True)])
            assert len(untrained) == (2 if case == "empty" else 0), case  # An empty answer has no loss.
            for extra in stretches(tokenizer, ids, [a > b for a, b in zip(mask, tagged[1], strict=True)]):
                assert re.fullmatch(TRAINED_BEYOND_THE_TWIN.get(name, "(?!)"), extra), (case, extra)
        elif twin is not source:
            check_without_a_twin(tokenizer, messages, ids, mask)
    assert {"one exchange", "repeats", "white space", "not ASCII"} <= set(taken) or name.startswith("glm")
    assert "ends with a question" in taken


def is_rightly_refused(refusal, name, messages, text):
    if refusal.reason == "no_end_token":
        return name.startswith("glm") and messages[-1]["role"] == "assistant"
    said = [each["content"].removeprefix("<think>").split("</think>")[0].strip() for each in messages]
    said += [messages[-1].get("reasoning_content", ""), *(["The weather now."] if tools_for(messages) else [])]
    said += [call["function"]["arguments"]["city"] for each in messages for call in each.get("tool_calls", ())]
    return refusal.reason == "part_not_rendered" and not all(each in text for each in said)


def check_without_a_twin(tokenizer, messages, ids, mask):
    """Many twins write another text, as when they keep the thoughts of earlier turns."""
    trained, others = ("\0".join(stretches(tokenizer, ids, [each == side for each in mask])) for side in (1, 0))
    answers = [each["content"].split("</think>")[-1].strip() for each in messages if each["role"] == "assistant"]
    assert re.search(".*".join(map(re.escape, answers)), trained, re.DOTALL)
    for text in (each["content"].strip() for each in messages if each["role"] != "assistant"):
        assert trained.count(text) == "\0".join(answers).count(text) or not text
    assert not re.search(r"(start\|>|turn>|header_id\|>)(assistant|model)|<[|｜]assistant", trained, re.IGNORECASE)
    assert not any(f'"{city}"' in others for city in ("Oslo", "Rome", "Köln"))
    for answer in filter(None, answers):
        assert re.search(rf"{re.escape(answer)}[^\0]*(\|>|｜>|</s>|turn>|response>|\0)", trained)


def test_the_templates_are_there():
    assert len(NAMES) > 100
    assert sum(bool(twin_of(name)) or "endgeneration" in SOURCES[name] for name in NAMES) > 100
