"""With no tokenizer, records are written as cleaned messages or strings, in the columns that TRL's trainers read.

Every shard has the same columns, so their types are settled from the input's first records, as a kept field's are.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokcore.chat.conversation import PART_LOST, Conversation, Message, Refused, is_plain, texts_of, with_roles_for
from tokcore.chat.exchanges import Completion, Exchange, Kind, arrow_values, exchanges_in, parse, sifted, with_columns
from tokcore.chat.options import TuningOptions
from tokcore.chat.tags import tagged_words
from tokcore.chat.verdicts import EQUAL_SIDES, with_verdicts
from tokcore.core.blocks import Block, arrow_strings
from tokcore.core.counts import Counts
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
            columns = zip(self.types.items(), tagged_words(block.records), strict=True)
            return with_columns(block, {name: column.cast(stored_type(kind)) for (name, kind), column in columns})
        block, found = exchanges_in(block, Kind(self.has_messages, reading.parts))
        block, found = sifted(block, self._cleaned, found)
        rows = list(map(self._values, found))
        values = {name: [row[name] for row in rows] for name in self.types}
        block = with_columns(block, {name: _column(values[name], kind) for name, kind in self.types.items()})
        if not reading.parts:
            return block.drop({"nothing_to_train": np.array([not _teaches(each) for each in found], bool)})
        if len(reading.parts) > 1:
            parts = [values[name] for name in reading.parts]
            sizes = [np.array([sum(map(len, _texts(each))) for each in part], np.int64) for part in parts]
            block = with_verdicts(block, [arrow_strings(list(map(as_json, part)))[0] for part in parts], sizes)
        if len(reading.parts) > 2:
            return block.drop({EQUAL_SIDES: np.array([_are_equal(*each.parted()[1:]) for each in found], bool)})
        return block

    def _cleaned(self, exchange: Exchange) -> Exchange:
        """With the four usual roles, a content in each message, and a weight for each answer that is not learnt."""
        if isinstance(exchange, Completion):
            return exchange
        if not self.has_messages:
            raise Refused(PART_LOST, "It has messages, but the first records had strings. Give --as-chat.")
        messages = list(map(_with_one_text, with_roles_for(exchange, ()).messages))
        for number in exchange.untrained:
            messages[number]["weight"] = 0
        if exchange.tools and _TOOLS not in self.types:
            raise _no_room_for(_TOOLS)
        if exchange.variables and _VARIABLES not in self.types:
            raise _no_room_for(_VARIABLES)
        if _PLAIN_MESSAGES in self.types.values() and not all(map(is_plain, messages)):
            raise _no_room_for("a message with more than a role and a text")
        return exchange.with_messages(messages)

    def _values(self, exchange: Exchange) -> dict[str, Any]:
        if isinstance(exchange, Completion):
            return dict(zip(self.types, exchange.parted(), strict=True))
        parts = [exchange.messages] if _MESSAGES in self.types else exchange.parted()
        return dict(zip(self.types, parts, strict=False)) | {_TOOLS: exchange.tools, _VARIABLES: exchange.variables}


def _types(reading: ReadOptions, options: TuningOptions, sample: Iterable[pa.RecordBatch]) -> dict[str, str]:
    has_messages = bool(options.as_chat or options.json_messages or reading.chat_field)
    has_more = has_tools = has_variables = options.json_messages
    for records in sample:
        for each in parse(Block(records, Counts()), Kind(has_messages, reading.parts))[1]:
            if isinstance(each, Conversation):
                has_messages = True
                has_more |= bool(each.untrained) or not all(map(is_plain, map(_with_one_text, each.messages)))
                has_tools, has_variables = has_tools or bool(each.tools), has_variables or bool(each.variables)
    names = reading.parts or ((_MESSAGES,) if reading.chat_field else ("prompt", "completion"))
    types = dict.fromkeys(names, JSON if has_more else _PLAIN_MESSAGES if has_messages else _STRING)
    return types | {name: JSON for name, is_there in {_TOOLS: has_tools, _VARIABLES: has_variables}.items() if is_there}


def _no_room_for(what: str) -> Refused:
    cure = "Give --json-messages, and --overwrite if a dataset is there"
    return Refused(PART_LOST, f"It has {what}, which the first records had no need of. {cure}.")


def _with_one_text(message: Message) -> Message:
    content = "".join(texts) if (texts := texts_of(message)) else message.get("content", "")
    return {"role": message["role"], "content": content} | message | {"content": content}  # In this order.


def _column(values: list[Any], kind: str) -> pa.Array:
    if kind != JSON:
        return arrow_values(values, stored_type(kind))
    return arrow_values([None if each is None else as_json(each) for each in values], pa.string()).cast(pa.json_())


def _texts(part: str | list[Message]) -> list[str]:
    return [part] if isinstance(part, str) else Conversation(part).texts()


def _are_equal(chosen: Any, rejected: Any) -> bool:
    """Apart from white space at their ends, which templates trim."""
    if list(map(str.strip, _texts(chosen))) != list(map(str.strip, _texts(rejected))):
        return False
    return with_strings(chosen, str.strip) == with_strings(rejected, str.strip)


def _teaches(exchange: Exchange) -> bool:
    if isinstance(exchange, Completion):
        return bool(exchange.strings[-1].strip())
    answers = (exchange.messages[number] for number in exchange.answers() if number >= exchange.prompt_count)
    return any("weight" not in each and ("tool_calls" in each or "".join(_texts([each])).strip()) for each in answers)
