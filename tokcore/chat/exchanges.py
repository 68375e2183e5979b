"""Makes conversations of a block's fields, and gives each a text for the steps and the word filter."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tokcore.chat.conversation import PART_LOST, Conversation, Refused, Result, attempts, is_plain
from tokcore.chat.messages import as_text, is_text, read_conversation, read_exchange, read_parts, system_prompts
from tokcore.core.blocks import Block, arrow_strings, mend_surrogates, reject_row
from tokcore.core.columns import ASIDES, CHAT, COMPLETION, PROMPT, REJECTED, TEXT, beside, names_beside
from tokcore.sources.options import LIKELY_PROMPTS
from tokcore.sources.values import ANY, convert_column, is_absent, values_of_any, with_strings
from tokcore.steps.step import Step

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

    strings: list[str]  # A prompt and its answers, or a pair of whole texts.
    # Whole texts are parted only after the steps, since the cut may fall in what those mask.
    are_whole: bool = False

    def parted(self) -> list[str]:
        """The prompt, and each answer. Whole texts are cut where TRL cuts them."""
        if not self.are_whole:
            return self.strings
        shared = os.path.commonprefix(self.strings)  # noqa: RUF071
        size = len(shared[:-1] if shared in self.strings else shared.removesuffix(" "))
        return [shared[:size], *(each[size:] for each in self.strings)]

    def prompt(self) -> list[str]:
        """Of whole texts, the part that does not depend on how alike the two answers begin."""
        if not self.are_whole:
            return self.strings[:1]
        shared = os.path.commonprefix(self.strings)  # noqa: RUF071
        if cue := _ANSWER_CUE.search(shared):
            end = cue.start()
        else:
            end = shared.rfind("\n") if "\n" in shared.strip() else max(map(shared.rfind, ".?!:"))
        return [shared[:end] if end > 0 else shared or min(self.strings)]

    def texts(self) -> list[str]:
        return self.strings

    def with_texts(self, texts: list[str]) -> "Completion":
        return self._replace(strings=texts)


Exchange = Conversation | Completion


class JoinMessages(Step):
    """Runs before a job's own steps."""

    use = name = "messages"

    def __init__(self, kind: Kind, for_steps: bool, for_splits: bool) -> None:
        self._kind, self._for_steps, self._for_splits = kind, for_steps, for_splits

    def apply(self, block: Block) -> Block:
        block, found = parse(block, self._kind)
        columns = {TEXT: arrow_strings([BETWEEN_MESSAGES.join(each.texts()) for each in found])[0]}
        if self._for_splits:
            columns[PROMPT] = arrow_strings([BETWEEN_MESSAGES.join(each.prompt()) for each in found])[0]
        if self._for_steps:
            columns[ASIDES] = arrow_values(list(map(_asides_of, found)), pa.list_(pa.string()))
        return with_columns(block, columns)


class JoinInput(Step):
    """For a text with a target: joins the two fields between which Alpaca's records divide a text."""

    use = name = "input"

    def apply(self, block: Block) -> Block:
        texts = list(map(_whole_prompt, block.texts.to_pylist(), _fields_beside(block.records)))
        return with_columns(block, {TEXT: arrow_strings(texts)[0]})


def with_columns(block: Block, columns: Mapping[str, pa.Array]) -> Block:
    """Each is added, or takes the place of the column of its name."""
    own = dict(zip(block.records.schema.names, block.records.columns, strict=True))
    return replace(block, records=pa.record_batch({**own, **columns}))


def arrow_values(values: list[Any], kind: pa.DataType) -> pa.Array:
    try:
        return pa.array(values, kind)
    except UnicodeEncodeError:  # JSON can spell half a character.
        return pa.array(with_strings(values, mend_surrogates), kind)


def without_refused(block: Block, refused: Mapping[int, Refused]) -> Block:
    """Rejects these rows. The log quotes a record's JSON, which shows more than its text."""
    if not refused:
        return block
    quoted = with_columns(block, {TEXT: block.records[CHAT].fill_null("")})
    return block.rejecting(
        {row: reject_row(quoted, row, each.reason, each.detail) for row, each in sorted(refused.items())}
    )


def sifted(block: Block, action: Callable[..., Result], *columns: Iterable[Any]) -> tuple[Block, list[Result]]:
    """Calls `action` for each record, and rejects those that it refuses. Gives the others, with their results."""
    results, refused = attempts(action, *columns)
    return without_refused(block, refused), list(results.values())


def parse(block: Block, kind: Kind) -> tuple[Block, list[Exchange]]:
    """The sound records, and the exchange of each as it was read."""
    if CHAT not in block.records.schema.names:  # --text-template has made their prompts, as texts.
        block = with_columns(block, {CHAT: convert_column(block.texts, ANY)})
    records = block.records
    columns = [values_of_any(records[name]) for name in (CHAT, COMPLETION, REJECTED) if name in records.schema.names]
    if len(columns) == 1 and not kind.parts:
        return sifted(block, read_conversation, columns[0], _fields_beside(records))
    names = kind.parts[-len(columns) :] or ("prompt", "completion")  # The sides may come with no prompt.
    parts = (dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True))
    return sifted(block, partial(_exchange, kind), parts, _fields_beside(records))


def exchanges_in(block: Block, kind: Kind) -> tuple[Block, list[Exchange]]:
    """The same, with what the steps have made of each."""
    block, found = parse(block, kind)
    if ASIDES not in block.records.schema.names:
        return block, found
    return sifted(block, _rewritten, found, block.texts.to_pylist(), block.records[ASIDES].to_pylist())


def _fields_beside(records: pa.RecordBatch) -> list[dict[str, Any]]:
    """Each record's well-known fields. Most files have none, and cost no work for each record."""
    columns = {name: records[beside(name)] for name in names_beside(records.schema.names)}
    present = {name: values_of_any(each) for name, each in columns.items() if pc.not_equal(each, "null").true_count}
    if not present:
        return [{}] * len(records)
    rows = (zip(present, values, strict=True) for values in zip(*present.values(), strict=True))
    return [{name: value for name, value in row if not is_absent(value)} for row in rows]


def _exchange(kind: Kind, parts: dict[str, Any], fields: dict[str, Any]) -> Exchange:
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
        return Completion([_BETWEEN_FIELDS.join([*system, each]) for each in texts], are_whole=True)
    return Completion([_BETWEEN_FIELDS.join([*system, texts[0]]), *texts[1:]])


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
    strings = exchange.changed(lambda *_: "").strings()
    return [text for text in dict.fromkeys(strings) if text and text not in _STRUCTURE]


def _rewritten(exchange: Exchange, text: str, asides: list[str]) -> Exchange:
    """The exchange with the text and the asides that the steps have left."""
    texts = exchange.texts()
    joined = BETWEEN_MESSAGES.join(texts)
    changes = {old: new for old, new in zip(_asides_of(exchange), asides, strict=True) if old != new}
    if changes and isinstance(exchange, Conversation):
        exchange = exchange.with_strings(lambda each: changes.get(each, each))
    elif text == joined or text == mend_surrogates(joined):
        return exchange
    pieces = text.split(_SEPARATOR)
    sizes = [each.count(_SEPARATOR) + 1 for each in texts]  # A text may hold separators of its own.
    if len(pieces) != sum(sizes) or len(exchange.texts()) != len(texts):
        raise Refused(
            "messages_mixed",
            "after the steps, its text no longer has one part for each message. "
            f"Have the steps keep each {BETWEEN_MESSAGES!r}, which stands between two messages.",
        )
    rest = iter(pieces)
    after = [_SEPARATOR.join(islice(rest, size)) for size in sizes]
    after[1:] = [each.removeprefix("\n") for each in after[1:]]
    after[:-1] = [each.removesuffix("\n") for each in after[:-1]]
    return exchange.with_texts(after)
