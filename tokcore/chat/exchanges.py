"""Makes conversations of a block's fields, and gives each a text for the steps and the word filter."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tokcore.chat.conversation import PART_LOST, Conversation, Refused, is_plain
from tokcore.chat.messages import as_text, is_text, read_conversation, read_exchange, read_parts, system_prompts
from tokcore.core.blocks import Block, arrow_strings, mend_surrogates, reject_row
from tokcore.core.columns import ASIDES, CHAT, COMPLETION, PROMPT, REJECTED, TEXT, beside, names_beside
from tokcore.sources.options import LIKELY_PROMPTS
from tokcore.sources.values import ANY, convert_column, is_absent, strings_in, values_of_any, with_strings
from tokcore.steps.step import Apply, Step

_SEPARATOR = "\x1e"  # ASCII's record separator. It is whitespace, so it is no word.
BETWEEN_MESSAGES = f"\n{_SEPARATOR}\n"
_BETWEEN_FIELDS = "\n\n"
_STRUCTURE = frozenset(
    "role content reasoning_content thinking reasoning tool_calls function arguments name type text "  # noqa: SIM905
    "system user assistant tool".split()
)
_ANSWER_CUE = re.compile(r"\n(?:### )?(?:Assistant|Response|Answer):|\[/INST\]|<\|assistant\|>|<\|im_start\|>assistant")


class Kind(NamedTuple):
    """What a job makes of its records' fields."""

    as_chat: bool = False  # Whether strings become messages too.
    parts: tuple[str, ...] = ()  # As in `ReadOptions.parts`.


class Completion(NamedTuple):
    """Strings, which need no template."""

    # None for a pair of whole texts. They are parted only after the steps, since the cut may fall in what those mask.
    question: str | None
    answers: tuple[str, ...]

    def parted(self) -> list[str]:
        """The prompt, and each answer. Whole texts are cut where TRL cuts them."""
        if self.question is not None:
            return [self.question, *self.answers]
        shared = os.path.commonprefix(self.answers)  # noqa: RUF071
        size = len(shared[:-1] if shared in self.answers else shared.removesuffix(" "))
        return [shared[:size], *(each[size:] for each in self.answers)]

    def prompt(self) -> list[str]:
        """Of whole texts, the part that does not depend on how alike the two answers begin."""
        if self.question is not None:
            return [self.question]
        shared = os.path.commonprefix(self.answers)  # noqa: RUF071
        cue = _ANSWER_CUE.search(shared)
        end = cue.start() if cue else shared.rfind("\n") if "\n" in shared.strip() else max(map(shared.rfind, ".?!:"))
        return [shared[:end] if end > 0 else shared or min(self.answers)]

    def texts(self) -> list[str]:
        return list(self.answers) if self.question is None else [self.question, *self.answers]

    def with_texts(self, texts: list[str]) -> "Completion":
        return Completion(None, tuple(texts)) if self.question is None else Completion(texts[0], tuple(texts[1:]))


Exchange = Conversation | Completion


class JoinMessages(Step):
    """Runs before a job's own steps."""

    use = name = "messages"

    def __init__(self, kind: Kind, for_steps: bool, for_splits: bool) -> None:
        self._kind, self._for_steps, self._for_splits = kind, for_steps, for_splits

    def set_up(self, files: Mapping[str, str]) -> Apply:
        return self._with_texts

    def _with_texts(self, block: Block) -> Block:
        records = with_prompts(block.records)
        found = parse(records, self._kind)
        sound = [Completion("", ()) if isinstance(each, Refused) else each for each in found]
        records = records.append_column(TEXT, arrow_strings([BETWEEN_MESSAGES.join(each.texts()) for each in sound])[0])
        if self._for_splits:
            prompts = [BETWEEN_MESSAGES.join(each.prompt()) for each in sound]
            records = records.append_column(PROMPT, arrow_strings(prompts)[0])
        if self._for_steps:
            asides = [list(map(mend_surrogates, _asides_of(each))) for each in sound]
            records = records.append_column(ASIDES, pa.array(asides, pa.list_(pa.string())))
        return without_refused(replace(block, records=records), found)


class JoinInput(Step):
    """For a text with a target: joins the two fields between which Alpaca's records divide a text."""

    use = name = "input"

    def set_up(self, files: Mapping[str, str]) -> Apply:
        return self._joined

    def _joined(self, block: Block) -> Block:
        records = block.records
        texts = list(map(_whole_prompt, records[TEXT].to_pylist(), _fields_beside(records)))
        place = records.schema.get_field_index(TEXT)
        return replace(block, records=records.set_column(place, TEXT, arrow_strings(texts)[0]))


def with_prompts(records: pa.RecordBatch) -> pa.RecordBatch:
    """Records as they were read have a text only if --text-template has made their prompts."""
    if TEXT not in records.schema.names:
        return records
    return records.append_column(CHAT, convert_column(records[TEXT], ANY)).drop_columns(TEXT)


def without_refused(block: Block, outcomes: Sequence[object]) -> Block:
    """`outcomes` has an item for each record. The log quotes a record's JSON, which shows more than its text."""
    refused = {row: each for row, each in enumerate(outcomes) if isinstance(each, Refused)}
    if not refused:
        return block
    quoted = block.with_texts(block.records[CHAT])
    rejects = [reject_row(quoted, row, each.reason, each.detail) for row, each in refused.items()]
    wanted = pa.array([row not in refused for row in range(len(outcomes))])
    return replace(block, records=block.records.filter(wanted)).with_rejects(rejects)


def exchanges_in(records: pa.RecordBatch, kind: Kind) -> list[Exchange | Refused]:
    """Each record's conversation, with what the steps have made of it."""
    found = parse(records, kind)
    if ASIDES not in records.schema.names:
        return found
    return list(map(_rewritten, found, records[TEXT].to_pylist(), records[ASIDES].to_pylist()))


def parse(records: pa.RecordBatch, kind: Kind) -> list[Exchange | Refused]:
    """Each record's conversation, as it was read."""
    columns = [values_of_any(records[name]) for name in (CHAT, COMPLETION, REJECTED) if name in records.schema.names]
    names = kind.parts[-len(columns) :] or ("prompt", "completion")  # The sides may come with no prompt.
    is_conversation = len(columns) == 1 and not kind.parts
    found: list[Exchange | Refused] = []
    for values, fields in zip(zip(*columns, strict=True), _fields_beside(records), strict=True):
        try:
            if is_conversation:
                found.append(read_conversation(values[0], fields))
            else:
                found.append(_exchange(dict(zip(names, values, strict=True)), fields, kind))
        except Refused as refusal:
            found.append(refusal)
    return found


def _fields_beside(records: pa.RecordBatch) -> list[dict[str, Any]]:
    """Each record's well-known fields. Most files have none, and cost no work for each record."""
    columns = {name: records[beside(name)] for name in names_beside(records.schema.names)}
    present = {name: values_of_any(each) for name, each in columns.items() if pc.not_equal(each, "null").true_count}
    if not present:
        return [{}] * len(records)
    rows = (zip(present, values, strict=True) for values in zip(*present.values(), strict=True))
    return [{name: value for name, value in row if not is_absent(value)} for row in rows]


def _exchange(parts: dict[str, Any], fields: dict[str, Any], kind: Kind) -> Exchange:
    if fields and "prompt" not in parts:
        parts, fields = _with_prompt_beside(parts, fields), {k: v for k, v in fields.items() if k not in LIKELY_PROMPTS}
    if fields and is_text(parts.get("prompt")):
        parts["prompt"] = _whole_prompt(as_text(parts["prompt"]), fields)
    elif fields and _whole_prompt("", fields):
        cure = "Move it into a message, or give it to --ignore-field"
        raise Refused(PART_LOST, f"The prompt is messages, so the field beside it cannot be joined to it. {cure}.")
    if kind.as_chat or parts.keys() == {"completion"} or not all(map(is_text, parts.values())):
        return read_parts(parts, fields) if kind.parts else read_exchange(parts["prompt"], parts["completion"], fields)
    for name in ("history", "tools", "functions"):
        if as_text(fields.get(name) or None).strip() not in ("", "[]", "null"):
            cure = f"Give --as-chat, or --ignore-field {name}"
            raise Refused(PART_LOST, f"The record has {name}, which only a chat template can write. {cure}.")
    system, texts = system_prompts(fields), list(map(as_text, parts.values()))
    if "prompt" not in parts:
        return Completion(None, tuple(_BETWEEN_FIELDS.join([*system, each]) for each in texts))
    return Completion(_BETWEEN_FIELDS.join([*system, texts[0]]), tuple(texts[1:]))


def _with_prompt_beside(sides: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """For a pair that was given no prompt. A model must not learn to judge answers without their questions."""

    def is_lacking(name: str) -> bool:
        said = as_text(fields.get(name)).strip()
        return bool(said) and not all(isinstance(each, str) and said in each for each in sides.values())

    if is_lacking("prompt"):
        return {"prompt": fields["prompt"], **sides}
    if all(map(is_text, sides.values())) and (name := next(filter(is_lacking, LIKELY_PROMPTS), None)):
        cure = f"Give --prompt-field {name}, or --ignore-field {name}"
        raise Refused(PART_LOST, f"The record has the field {name}, which its two sides do not hold. {cure}.")
    return sides


def _whole_prompt(prompt: str, fields: dict[str, Any]) -> str:
    parts = (fields.get("instruction"), prompt, fields.get("input"), fields.get("context"))
    filled = [text for each in parts if each not in ([], {}) and (text := as_text(each)).strip()]
    return _BETWEEN_FIELDS.join(filled) or prompt


def _asides_of(exchange: Exchange) -> list[str]:
    """The strings that a template may write beside the texts, such as names, keys and the tools' schemas."""
    if isinstance(exchange, Completion):
        return []
    if not exchange.tools and not exchange.variables and all(map(is_plain, exchange.messages)):
        return []
    return [text for text in dict.fromkeys(strings_in(_without_texts(exchange))) if text and text not in _STRUCTURE]


def _without_texts(conversation: Conversation) -> list[Any]:
    return [conversation.changed(lambda *_: "").messages, conversation.tools, conversation.variables]


def _rewritten(exchange: Exchange | Refused, text: str, asides: list[str]) -> Exchange | Refused:
    if isinstance(exchange, Refused):
        return exchange
    texts = exchange.texts()
    changes = {old: new for old, new in zip(_asides_of(exchange), asides, strict=True) if old != new}
    is_same = text == (joined := BETWEEN_MESSAGES.join(texts)) or text == mend_surrogates(joined)
    if is_same and not changes:
        return exchange
    if changes and isinstance(exchange, Conversation):
        messages, tools, variables = with_strings(_without_texts(exchange), lambda each: changes.get(each, each))
        exchange = replace(exchange, messages=messages, tools=tools, variables=variables)
    after = _cut_like(texts, text)
    if after is None or len(after) != len(exchange.texts()):
        return Refused(
            "messages_mixed",
            "after the steps, its text no longer has one part for each message. "
            f"Have the steps keep each {BETWEEN_MESSAGES!r}, which stands between two messages.",
        )
    return exchange.with_texts(after)


def _cut_like(before: list[str], joined: str) -> list[str] | None:
    """The texts in `joined`, each with as many separators of its own as it had before. None if any is missing."""
    pieces, sizes = joined.split(_SEPARATOR), [each.count(_SEPARATOR) + 1 for each in before]
    if len(pieces) != sum(sizes):
        return None
    texts, start = [], 0
    for size in sizes:
        text = _SEPARATOR.join(pieces[start : start + size])
        text = text.removeprefix("\n") if start else text
        start += size
        texts.append(text.removesuffix("\n") if start < len(pieces) else text)
    return texts
