"""Conversations and small chat templates that the tests of chat share."""

import itertools

from tokcore.chat.encoder import ChatEncoder
from tokcore.chat.messages import read_conversation
from tokcore.chat.settings import ChatSpec
from tokcore.encoders.loader import resolve_tokenizer
from tokcore.encoders.options import EncodeOptions

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PLACE = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The weather now.", "parameters": PLACE}}]


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def calls(*cities, content="", **more):
    functions = [{"name": "weather", "arguments": {"city": city}} for city in cities]
    made = [{"type": "function", "id": f"call0000{n}", "function": each} for n, each in enumerate(functions)]
    return answer(content, tool_calls=made, **more)


def result(content, number=0):
    return {"role": "tool", "name": "weather", "tool_call_id": f"call0000{number}", "content": content}


PLAIN = {
    "one exchange": [user("What is 2+2?"), answer("It is 4.")],
    "system": [system("Be brief."), user("Hi"), answer("Hello."), user("And?"), answer("Bye.")],
    "repeats": [user("Say yes"), answer("Say yes"), user("Say yes"), answer("yes")],
    "empty": [user("Hi"), answer(""), user(""), answer("Hello."), user("More"), answer("")],
    "white space": [user("  Hi \n"), answer("\n\n Hello  \n"), user("\tAnd?"), answer(" Bye. ")],
    "not ASCII": [user("Wie spät? 中文"), answer("中文 naïve 🙂"), user("e\u0301"), answer("Привет")],
    "ends with a question": [user("Hi"), answer("Hello."), user("And?")],
}
CONVERSATIONS = PLAIN | {
    "consecutive answers": [user("Hi"), answer("One."), answer("Two."), user("And?"), answer("Three.")],
    "answer first": [answer("Welcome."), user("Hi"), answer("Hello.")],
    "reasoning": [
        user("Hi"),
        answer("A.", reasoning_content="Hm."),
        user("And?"),
        answer("B.", reasoning_content="So."),
    ],
    "last reasoning": [user("Hi"), answer("Hello.", reasoning_content="Let me see.")],
    "inline reasoning": [user("Hi"), answer("<think>\nHm.\n</think>\n\nHello.")],
    "tool call": [user("Weather?"), calls("Oslo"), result("Rain"), answer("It rains."), user("Ta"), answer("Bye.")],
    "tool call last": [system("Be brief."), user("Weather?"), calls("Köln", content="Let me look.")],
    "two calls": [user("Both?"), calls("Oslo", "Rome"), result("Rain"), result("Sun", 1), answer("Mixed.")],
    "reasoned calls": [
        user("Weather?"),
        calls("Oslo", reasoning_content="Ask."),
        result("Rain"),
        calls("Rome", reasoning_content="Again."),
        result("Sun"),
        answer("Mixed.", reasoning_content="Done."),
    ],
}


def tools_for(messages):
    return TOOLS if any("tool_calls" in each for each in messages) else None


def chat_encoder(template, tokenizer="bytes", parse=False, **chat):
    chat = {"special_tokens": {"bos_token": "<s>", "eos_token": "</s>"}} | chat
    options = EncodeOptions(parse_special_tokens=parse)
    return ChatEncoder(resolve_tokenizer(tokenizer), options, ChatSpec({"default": template}, **chat))


def rows_of(encoded):
    """For each conversation its ids and mask, or its refusal."""
    rows = zip(encoded.ids.to_arrow().to_pylist(), encoded.trained.to_arrow().to_pylist(), strict=True)
    return [encoded.refused.get(number, row) for number, row in enumerate(rows)]


def encode_one(encoder, messages, tools=None):
    return rows_of(encoder.encode([read_conversation(messages, {"tools": tools})]))[0]


def marked(row, decode=lambda ids: bytes(each - 1 for each in ids).decode()):
    """The text, with « and » around what is trained."""
    runs = itertools.groupby(zip(*row, strict=True), key=lambda pair: pair[1])
    return "".join(("«{}»" if trained else "{}").format(decode([i for i, _ in run])) for trained, run in runs)
