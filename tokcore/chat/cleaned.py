"""With no tokenizer, records are written as cleaned messages or strings, in the columns that TRL's trainers read.

Every shard has the same columns, so their types are settled from the input's first records, as a kept field's are.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokcore.chat.conversation import PART_LOST, Conversation, Message, Refused, is_plain, texts_of, with_roles_for
from tokcore.chat.exchanges import Completion, Exchange, Kind, exchanges_in, parse, with_prompts, without_refused
from tokcore.chat.options import TuningOptions
from tokcore.chat.tags import tagged_words
from tokcore.chat.verdicts import EQUAL_SIDES, with_verdicts
from tokcore.core.blocks import Block, arrow_strings, mend_surrogates
from tokcore.core.schema import JSON, Schema, stored_type
from tokcore.sources.options import ReadOptions
from tokcore.sources.values import as_json, with_strings

_STRING, _PLAIN_MESSAGES = "string", '[{"role":"string","content":"string"}]'
_MESSAGES, _TOOLS, _VARIABLES = "messages", "tools", "chat_template_kwargs"


class Cleaning(NamedTuple):
    """How records that are more than a text are stored without tokens."""

    types: Mapping[str, str] = {}  # Of the columns that a model is to read.
    as_chat: bool = False  # This and the next are the options as they were given.
    json_messages: bool = False

    @classmethod
    def settled(
        cls, reading: ReadOptions, options: TuningOptions, sample: Iterable[pa.RecordBatch], earlier: Schema | None
    ) -> "Cleaning":
        """The types of an `earlier` run are kept."""
        if reading.word_label_field:
            return cls({reading.text_field: '["string"]', reading.word_label_field: '["int"]'})
        if not reading.reads_conversations:
            return cls()
        types = (earlier and cls.of(earlier).types) or _types(reading, options, sample)
        return cls(types, options.as_chat, options.json_messages)

    @classmethod
    def of(cls, schema: Schema) -> "Cleaning":
        return cls({each.name: each.type for each in schema.fields if each.is_content})

    @property
    def has_messages(self) -> bool:
        return _STRING not in self.types.values()

    def applied_to(self, block: Block, reading: ReadOptions) -> Block:
        """Adds the columns, once the steps have run."""
        if reading.word_label_field:
            return self._with_columns(block, tagged_words(block.records))
        outcomes = list(map(self._cleaned, exchanges_in(block.records, Kind(self.has_messages, reading.parts))))
        found = [each for each in outcomes if not isinstance(each, Refused)]
        rows = list(map(self._values, found))
        columns = (_column([row[name] for row in rows], kind) for name, kind in self.types.items())
        block = self._with_columns(without_refused(block, outcomes), columns)
        if not reading.parts:
            return block.drop({"nothing_to_train": np.array([not _teaches(each) for each in found], bool)})
        if len(reading.parts) > 1:
            parts = [[row[name] for row in rows] for name in reading.parts]
            sizes = [np.array([sum(map(len, _texts(each))) for each in part], np.int64) for part in parts]
            block = with_verdicts(block, [arrow_strings(list(map(as_json, part)))[0] for part in parts], sizes)
        if len(reading.parts) > 2:
            return block.drop({EQUAL_SIDES: np.array([_are_equal(*each.parted()[1:]) for each in found], bool)})
        return block

    def _with_columns(self, block: Block, columns: Iterable[pa.Array]) -> Block:
        records = block.records
        for (name, kind), column in zip(self.types.items(), columns, strict=True):
            records = records.append_column(name, column.cast(stored_type(kind)))
        return replace(block, records=records)

    def _cleaned(self, exchange: Exchange | Refused) -> Exchange | Refused:
        if not isinstance(exchange, Conversation):
            return exchange
        if not self.has_messages:
            return Refused(PART_LOST, "It has messages, but the first records had strings. Give --as-chat.")
        try:
            exchange = _tidied(exchange)
        except Refused as refusal:
            return Refused(refusal.reason, refusal.detail)
        lacks = {
            "tools": exchange.tools and _TOOLS not in self.types,
            _VARIABLES: exchange.variables and _VARIABLES not in self.types,
            "a message with more than a role and a text": _PLAIN_MESSAGES in self.types.values()
            and not all(map(is_plain, exchange.messages)),
        }
        for what in filter(lacks.__getitem__, lacks):
            cure = "Give --json-messages, and --overwrite if a dataset is there"
            return Refused(PART_LOST, f"It has {what}, which the first records had no need of. {cure}.")
        return exchange

    def _values(self, exchange: Exchange) -> dict[str, Any]:
        if isinstance(exchange, Completion):
            return dict(zip(self.types, exchange.parted(), strict=True))
        parts = [exchange.messages] if _MESSAGES in self.types else exchange.parted()
        return dict(zip(self.types, parts, strict=False)) | {_TOOLS: exchange.tools, _VARIABLES: exchange.variables}


def _types(reading: ReadOptions, options: TuningOptions, sample: Iterable[pa.RecordBatch]) -> dict[str, str]:
    has_messages = bool(options.as_chat or options.json_messages or reading.chat_field)
    has_more = has_tools = has_variables = options.json_messages
    for records in map(with_prompts, sample):
        for each in parse(records, Kind(has_messages, reading.parts)):
            if isinstance(each, Conversation):
                has_messages = True
                has_more |= bool(each.untrained) or not all(map(is_plain, map(_with_one_text, each.messages)))
                has_tools, has_variables = has_tools or bool(each.tools), has_variables or bool(each.variables)
    names = reading.parts or ((_MESSAGES,) if reading.chat_field else ("prompt", "completion"))
    types = dict.fromkeys(names, JSON if has_more else _PLAIN_MESSAGES if has_messages else _STRING)
    return types | {name: JSON for name, is_there in {_TOOLS: has_tools, _VARIABLES: has_variables}.items() if is_there}


def _tidied(conversation: Conversation) -> Conversation:
    """With the four usual roles, a content in each message, and the weight of each answer that is not to be learnt."""
    messages = list(map(_with_one_text, with_roles_for(conversation, ()).messages))
    for number in conversation.untrained:
        messages[number] = messages[number] | {"weight": 0}
    return conversation.with_messages(messages)


def _with_one_text(message: Message) -> Message:
    content = "".join(texts) if (texts := texts_of(message)) else message.get("content", "")
    return {"role": message["role"], "content": content} | message | {"content": content}  # In this order.


def _column(values: list[Any], kind: str) -> pa.Array:
    if kind == JSON:
        return arrow_strings([None if each is None else as_json(each) for each in values])[0]  # type: ignore[misc]
    try:
        return pa.array(values, stored_type(kind))
    except UnicodeEncodeError:  # JSON can spell half a character.
        return pa.array(with_strings(values, mend_surrogates), stored_type(kind))


def _texts(part: str | list[Message]) -> list[str]:
    return [part] if isinstance(part, str) else Conversation(part).texts()


def _are_equal(chosen: Any, rejected: Any) -> bool:
    """Apart from white space at their ends, which templates trim."""
    if list(map(str.strip, _texts(chosen))) != list(map(str.strip, _texts(rejected))):
        return False
    return with_strings(chosen, str.strip) == with_strings(rejected, str.strip)


def _teaches(exchange: Exchange) -> bool:
    if isinstance(exchange, Completion):
        return bool(exchange.answers[0].strip())
    answers = (exchange.messages[number] for number in exchange.answers() if number >= exchange.prompt_count)
    return any("weight" not in each and ("tool_calls" in each or "".join(_texts([each])).strip()) for each in answers)
