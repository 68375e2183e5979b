"""Gives conversations, and prompts with completions, their ids and their loss masks."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.chat.conversation import NOT_LOCATED, Conversation, Refused, attempts
from tokcore.chat.exchanges import Completion, Exchange, Kind, exchanges_in, without_refused
from tokcore.chat.messages import SET_BY_TOKCORE
from tokcore.chat.renderer import Literals, Rendered, Renderer
from tokcore.chat.settings import ChatSpec, no_template
from tokcore.chat.template import Template
from tokcore.chat.vocabulary import Text, shared_lengths, vocabulary_for
from tokcore.core.blocks import Block, arrow_strings
from tokcore.core.columns import IDS, TRAINED
from tokcore.core.counts import Counts
from tokcore.core.errors import UsageError, suggestion
from tokcore.core.ragged import Ragged, join_rows, whole_answers
from tokcore.core.words import count_words
from tokcore.encoders.encoder import Framed, FramedEncoder
from tokcore.encoders.engine import Markers
from tokcore.encoders.options import EncodeOptions
from tokcore.encoders.spec import TokenizerSpec

_CONTROL_TOKEN = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+[|｜]>|<(?:start|end)_of_\w+>")
_MOST_RENDERERS = 64


class Encoded(NamedTuple):
    ids: Ragged
    trained: Ragged  # int8: 1 for each id that has a loss.
    refused: dict[int, Refused]  # By row. Such a row is empty.
    left_out: dict[int, Counter[str]]  # By row, the parts that its template was allowed to leave out.


_NO_ROWS = Encoded(Ragged.from_lists([]), Ragged.filled(np.int8(0), np.zeros(0, np.int64)), {}, {})
_NO_TEXT = Rendered(Text(""), [], Counter())


class ChatEncoder:
    """Safe to share between threads. A row depends on its own conversation alone."""

    def __init__(self, spec: TokenizerSpec, options: EncodeOptions, chat: ChatSpec) -> None:
        self.spec, self.options, self.chat = spec, options, chat
        self._templates = _templates(chat)
        self.vocabulary = vocabulary_for(spec, options, chat.special_tokens, self._templates)
        self._literals = Literals(() if options.parse_special_tokens else self.vocabulary.special)
        self._renderers = lru_cache(_MOST_RENDERERS)(self._renderer)

    def __reduce__(self) -> tuple[object, ...]:
        return ChatEncoder, (self.spec, self.options, self.chat)

    def unknown_tokens(self) -> list[str]:
        """What the template writes as control tokens, and the tokenizer would cut into pieces."""
        written = _CONTROL_TOKEN.findall(self._renderers(0, "{}").sample())
        markers = self.vocabulary.markers  # The byte tokenizer has none, and is meant to spell everything out.
        return [token for token in dict.fromkeys(written) if markers and not any(token in each for each in markers)]

    @cached_property
    def restarts(self) -> list[str]:
        """The template's special tokens before which a rendering may be cut, with no change to its ids."""
        sample = self._renderers(0, "{}").sample()
        return [each for each in self.vocabulary.special if each in sample and self.vocabulary.restarts_at(each)]

    def encode(self, conversations: Sequence[Conversation]) -> Encoded:
        """Neither truncates nor pads. A template that does too much work is a TokcoreError."""
        rendered, refused = attempts(self.render, conversations)
        rows = [rendered.get(row, _NO_TEXT) for row in range(len(conversations))]
        texts, edges = [each.text for each in rows], [each.edges for each in rows]
        ids, places, unsure = self.vocabulary.encode_with_edges(texts, edges)
        trained = _mask_of(ids, places)
        if self.chat.train_on == "all":
            trained = Ragged(1 - trained.values, trained.offsets)
        detail = "An answer starts or ends inside a word, and tokcore cannot tell at which token. Use --train-on all."
        refused |= dict.fromkeys(unsure, Refused(NOT_LOCATED, detail))
        lengths = ids.lengths
        lengths[unsure] = 0
        left_out = {row: each.left_out for row, each in rendered.items() if each.left_out}
        return Encoded(ids.head(lengths), trained.head(lengths), refused, left_out)

    def render(self, conversation: Conversation) -> Rendered:
        number, switches = -1 if conversation.tools else 0, "{}"
        if variables := conversation.variables:
            # A switch such as enable_thinking changes how a turn begins, which a renderer learns once.
            own = {name: value for name, value in variables.items() if _is_switch(value)}
            switches = json.dumps({name: own[name] for name in sorted(self._templates[number].names & own.keys())})
            conversation = replace(conversation, variables={name: variables[name] for name in variables.keys() - own})
        return self._renderers(number, switches).render(conversation)

    def _renderer(self, number: int, switches: str) -> Renderer:
        template = self._templates[number].with_variables(json.loads(switches))
        return Renderer(template, self.vocabulary, self._literals, self.chat)


def _mask_of(ids: Ragged, edges: np.ndarray) -> Ragged:
    """Marks `ids.values[start:end]` for each start and end in `edges`. The stretches are in order, and may overlap."""
    runs = np.diff(np.maximum.accumulate(edges), prepend=0, append=len(ids.values))
    return Ragged(np.repeat((np.arange(len(runs)) & 1).astype(np.int8), runs), ids.offsets)


def _is_switch(value: Any) -> bool:
    """Whether a variable holds no text of the record's: it is a short word, a number, a boolean, or empty."""
    if isinstance(value, str):
        return bool(re.fullmatch(r"\w{0,16}", value))
    return not (value and isinstance(value, list | dict))


def _templates(chat: ChatSpec) -> list[Template]:
    """The first is for conversations without tools, and the last for those with."""
    if "default" not in chat.templates:
        known = ", ".join(sorted(chat.templates)) or "none"
        raise UsageError(f"The tokenizer has no default chat template (it has {known}). Give one with --chat-template.")
    for name in sorted(chat.variables.keys() & SET_BY_TOKCORE):
        raise UsageError(f"The chat template's variable {name} is set by tokcore. Leave it out.")
    try:
        today = datetime.fromisoformat(chat.date).replace(tzinfo=None)
    except ValueError:
        raise UsageError(f"The date {chat.date!r} cannot be read. Give one such as 2025-01-31.") from None
    names, variables = {"default": "", "tool_use": " tool_use"}, chat.special_tokens | chat.variables
    found = [Template(names[name], chat.templates[name], variables, today) for name in names if name in chat.templates]
    read = {name for each in found for name in each.names}
    for name in chat.variables.keys() - read:
        cure = "Mend that --template-var, or leave it out."
        raise UsageError(f"The chat template reads no variable {name}.{suggestion(name, read)} {cure}")
    return found


def encode_completions(encoder: FramedEncoder, prompts: pa.Array, *sides: pa.Array) -> Encoded:
    """The ids that TRL's trainers give strings: a prompt, and each completion of it. Nothing is truncated.

    A prompt and a completion are tokenized as one text, inside the tokenizer's markers, and end in one EOS. The
    completion starts at the first token that the prompt alone does not give. So a token that holds the end of the
    prompt and the start of the completion is trained, as in TRL.
    """
    engine, eos = encoder.engine, encoder.framing.eos
    if engine.width != 1:
        raise UsageError(f"{encoder.spec.name} gives several ids for a token, which cannot be labels. Use another.")
    markers = Markers() if encoder.options.no_special_tokens else engine.markers
    before, after = np.array(markers.before, np.int32), np.array(markers.after, np.int32)
    if not sides:
        return in_parts(before, join_rows([engine.encode_in_slices(prompts), after]), [])
    if eos is None and not after.size:
        raise UsageError(
            f"The tokenizer {encoder.spec.name} states no EOS token to end a completion. Name one with --eos-token."
        )
    if eos is not None:
        spelt = engine.decode([eos]).strip()  # type: ignore[list-item]
        sides = tuple(_without_suffix(each, spelt) for each in sides)
        after = after if eos in after else np.insert(after, 0, eos)
    large, nothing = prompts.cast(pa.large_string()), pa.scalar("", pa.large_string())
    texts = (pc.binary_join_element_wise(large, each.cast(large.type), nothing) for each in sides)
    wholes = [join_rows([engine.encode_in_slices(each), after]) for each in texts]
    return in_parts(before, engine.encode_in_slices(prompts), wholes)


def _without_suffix(texts: pa.Array, suffix: str) -> pa.Array:
    if not suffix:
        return texts
    return pc.if_else(pc.ends_with(texts, suffix), pc.utf8_slice_codeunits(texts, 0, -len(suffix)), texts)


def in_parts(head: Ragged | np.ndarray, prompt: Ragged, wholes: Sequence[Ragged]) -> Encoded:
    """Each row's prompt and sides end to end. Each of `wholes` is the prompt with one side, and all follow `head`.

    In place of a mask it gives each token's part: 0 for the prompt, and then 1 and 2. With one side that is the same.
    """
    shared = np.min([prompt.lengths, *(shared_lengths(prompt, each) for each in wholes)], axis=0)
    parts = [join_rows([head, prompt.head(shared)])]
    parts += [each.spans(each.offsets[:-1] + shared, each.offsets[1:]) for each in wholes]
    numbers = (Ragged.filled(np.int8(number), each.lengths) for number, each in enumerate(parts))
    return Encoded(join_rows(parts), join_rows(numbers), {}, {})


class Masker:
    """Gives each conversation or completion of a block its ids and its loss mask."""

    def __init__(self, encoder: FramedEncoder, chat: ChatSpec, parts: tuple[str, ...] = ()) -> None:
        self._encoder, self._spec, self._kind = encoder, chat, Kind(chat.as_chat, parts)

    @cached_property
    def chat(self) -> ChatEncoder:
        """Made when it is first needed, since a template's faults do not concern prompts that are strings."""
        if not self._spec.templates:
            raise no_template(self._encoder.spec.name)
        return ChatEncoder(self._encoder.spec, self._encoder.options, self._spec)

    def frame(self, block: Block) -> tuple[Block, Framed]:
        """The records that have something to train on, and their tokens."""
        block, exchanges = exchanges_in(block, self._kind)
        ids, trained, refused, left_out = self._encode(exchanges)
        is_sound, faults = ~np.isin(np.arange(len(ids)), list(refused)), self._faults(ids, trained)
        block = without_refused(block, refused).drop({reason: fault[is_sound] for reason, fault in faults.items()})
        is_kept = is_sound & ~np.any(list(faults.values()), axis=0)
        lost = sum((parts for row, parts in left_out.items() if is_kept[row]), Counter[str]())
        block, rows = replace(block, counts=block.counts + Counts(left_out=lost)), np.flatnonzero(is_kept)
        return self._framed(block, ids.take(rows), trained.take(rows))

    def _encode(self, exchanges: list[Exchange]) -> Encoded:
        """A block may hold both conversations and strings. They are encoded apart, and then put back in order."""
        is_string = np.array([isinstance(each, Completion) for each in exchanges], bool)
        conversations = [each for each in exchanges if isinstance(each, Conversation)]
        strings = [each.parted() for each in exchanges if isinstance(each, Completion)]
        columns = [arrow_strings(each)[0] for each in zip(*strings, strict=True)]
        first = self._encode_conversations(conversations) if conversations else _NO_ROWS
        if not strings:
            return first
        second, rows = self._encode_strings(*columns), np.argsort(is_string, kind="stable")
        in_order = np.argsort(rows)
        return Encoded(
            Ragged.stacked([first.ids, second.ids]).take(in_order),
            Ragged.stacked([first.trained, second.trained]).take(in_order),
            {int(rows[at]): each for at, each in first.refused.items()},
            {int(rows[at]): each for at, each in first.left_out.items()},
        )

    def _encode_conversations(self, conversations: Sequence[Conversation]) -> Encoded:
        return self.chat.encode(conversations)

    def _encode_strings(self, prompts: pa.Array, *sides: pa.Array) -> Encoded:
        encoded = encode_completions(self._encoder, prompts, *sides)
        marks = np.int8(1) if self._spec.train_on == "all" else encoded.trained.values
        is_said = np.repeat(count_words(sides[0], enough=1) > 0, encoded.ids.lengths)  # An empty answer has no loss.
        return encoded._replace(trained=Ragged(marks * is_said, encoded.ids.offsets))

    def _faults(self, ids: Ragged, trained: Ragged) -> dict[str, np.ndarray]:
        """The rows to drop, by reason."""
        faults = {"nothing_to_train": ~_teaches(trained, ids.lengths)}
        if limit := self._encoder.options.max_length:
            faults["too_long"] = ~_teaches(trained, whole_answers(trained, limit))
        return faults

    def _framed(self, block: Block, ids: Ragged, trained: Ragged) -> tuple[Block, Framed]:
        limit = self._encoder.options.max_length
        lengths = whole_answers(trained, limit) if limit else ids.lengths
        parts = {IDS: [ids.head(lengths)], TRAINED: [trained.head(lengths)]}
        return block, self._encoder.framing.joined(parts, lengths, lengths < ids.lengths)


def _teaches(trained: Ragged, lengths: np.ndarray) -> np.ndarray:
    """Whether so many tokens of each row have a loss. Nothing comes before the first, so a model cannot learn it."""
    starts = trained.offsets[:-1]
    marks = trained.spans(starts + np.minimum(lengths, 1), starts + lengths)
    return marks.sums(marks.values > 0) > 0
