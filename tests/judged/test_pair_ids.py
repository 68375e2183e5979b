"""Pairs under each kind of tokenizer and each of TRL's templates, beside three calls of `apply_chat_template`.

tokcore tokenizes the shared beginning only once, which must change no id. TRL itself judges in tests/trainers.
"""

import json
from datetime import date
from os.path import commonprefix

import pyarrow as pa
import pytest
from transformers import AutoTokenizer

from tests.chat_tokenizers import KINDS, write_tokenizers
from tests.chats import PLAIN, answer
from tests.judged.test_chat_templates import NEED_PARTS
from tests.judged.test_chat_tokenizers import AS_JSON, TURNS, template
from tests.judged.trl_templates import NAMED, NAMES, SOURCES, judge_for, write_tokenizer
from tokcore.chat.settings import ChatSpec
from tokcore.chat.sides import SidesEncoder
from tokcore.core.blocks import Block
from tokcore.core.columns import CHAT, COMPLETION, PART, REJECTED, TEXT
from tokcore.core.counts import Counts
from tokcore.encoders.encoder import FramedEncoder
from tokcore.encoders.loader import resolve_tokenizer
from tokcore.encoders.options import EncodeOptions

PAIRS = [
    (PLAIN[name][:-1], PLAIN[name][-1:], [answer("\n No.")])
    for name in ("one exchange", "repeats", "white space", "not ASCII")
]


def ours(tokenizer, source, special_tokens):
    """The parts of each pair, or the reasons for which some were rejected."""
    chat = ChatSpec({"default": source}, special_tokens, date=date.today().isoformat())
    encoder = FramedEncoder(resolve_tokenizer(tokenizer), EncodeOptions())
    columns = {name: [json.dumps(each[n]) for each in PAIRS] for n, name in enumerate((CHAT, COMPLETION, REJECTED))}
    block = Block(pa.record_batch(columns | {TEXT: [""] * len(PAIRS)}), Counts())
    block, framed = SidesEncoder(encoder, chat, ("prompt", "chosen", "rejected")).frame(block)
    parts = (framed.ids.where(framed.columns[PART].values == number).to_arrow().to_pylist() for number in range(3))
    return set(block.counts.rejected) or list(zip(*parts, strict=True))


def theirs(judge, source):
    def ids_of(messages, **how):
        return judge.apply_chat_template(messages, chat_template=source, **how)["input_ids"]

    found = []
    for prompt, *sides in PAIRS:
        asked, wholes = ids_of(prompt, add_generation_prompt=True), [ids_of(prompt + each) for each in sides]
        size = len(commonprefix([asked, *wholes]))  # noqa: RUF071
        found.append((asked[:size], *(each[size:] for each in wholes)))
    return found


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return write_tokenizers(tmp_path_factory.mktemp("tokenizers"))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_tokenizer(folders, kind):
    judge = AutoTokenizer.from_pretrained(folders[AS_JSON.get(kind, kind)])
    for source in (template(*turn, tagged=False) for turn in TURNS):
        assert ours(folders[kind], source, {"eos_token": judge.eos_token}) == theirs(judge, source), source


@pytest.mark.parametrize("name", sorted(set(NAMES) - NEED_PARTS))
def test_each_of_trls_templates(tokenizer, name):
    # GLM's write nothing after the last answer, so a model would never learn to stop.
    expected = {"no_end_token"} if name.startswith("glm") else theirs(judge_for(tokenizer), SOURCES[name])
    assert ours(tokenizer, SOURCES[name], NAMED) == expected
