"""Gives conversations, and prompts with completions, their ids and their loss masks."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.chat.conversation import NOT_LOCATED, Conversation, Refused
from tokcore.chat.exchanges import Completion, Exchange, Kind, exchanges_in, without_refused
from tokcore.chat.renderer import Literals, Rendered, Renderer
from tokcore.chat.settings import ChatSpec, no_template
from tokcore.chat.template import Template
from tokcore.chat.vocabulary import ByteVocabulary, HuggingFaceVocabulary, SentencePieceVocabulary, Text, Vocabulary
from tokcore.core.blocks import Block
from tokcore.core.columns import IDS, TRAINED
from tokcore.core.counts import Counts
from tokcore.core.errors import UsageError, suggestion
from tokcore.core.ragged import Ragged, join_rows, offsets_of, whole_answers
from tokcore.core.words import count_words
from tokcore.encoders.encoder import Framed, FramedEncoder, engine_for
from tokcore.encoders.engine import Markers
from tokcore.encoders.hf_engine import HuggingFaceEngine
from tokcore.encoders.options import EncodeOptions
from tokcore.encoders.spec import TokenizerSpec

_RESERVED = ("messages", "tools", "add_generation_prompt")
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL_TOKEN = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+[|｜]>|<(?:start|end)_of_\w+>")
_MOST_RENDERERS = 64
_SPACE = 32  # Any byte above it is called ink here.


class Encoded(NamedTuple):
    ids: Ragged
    trained: Ragged  # int8: 1 for each id that has a loss.
    refused: dict[int, Refused]  # By row. Such a row is empty.
    left_out: dict[int, Counter[str]]  # By row, the parts that its template was allowed to leave out.


def _mask_of(ids: Ragged, starts: np.ndarray, ends: np.ndarray) -> Ragged:
    """Marks `ids.values[start:end]` for each pair. The pairs are in order, and may overlap."""
    ends = np.maximum.accumulate(np.maximum(starts, ends))
    edges = np.column_stack([starts, ends]).reshape(-1)
    runs = np.diff(np.maximum.accumulate(edges), prepend=0, append=len(ids.values))
    return Ragged(np.repeat((np.arange(len(runs)) & 1).astype(np.int8), runs), ids.offsets)


def shared_lengths(some: Ragged, others: Ragged) -> np.ndarray:
    """For each row, how many ids the two start with alike."""
    lengths = np.minimum(some.lengths, others.lengths)
    some, others = some.head(lengths), others.head(lengths)
    differences = np.append(np.flatnonzero(some.values != others.values), len(some.values))
    starts = some.offsets[:-1]
    return np.minimum(differences[np.searchsorted(differences, starts)] - starts, lengths)


def _token_edges(
    vocabulary: Vocabulary, texts: Sequence[Text], array: pa.Array, ids: Ragged, edges: Sequence[list[int]]
) -> tuple[np.ndarray, set[int]]:
    """Finds the tokens that overlap some stretches of each text.

    `edges` has each row's starts and ends by turns, in characters. Gives them all as places in `ids.values`, and the
    rows for which that is not certain. The engines give no offsets, so there are three ways to find them. Each is exact
    where it applies, and a row takes the first that does.
    """
    rows = np.repeat(np.arange(len(texts)), np.fromiter(map(len, edges), np.int64, len(edges)))
    data = Ragged.from_bytes(array)
    in_bytes = (each if text.isascii() else _in_bytes(text, each) for (text, _), each in zip(texts, edges, strict=True))
    places = data.offsets[rows] + np.fromiter(chain.from_iterable(in_bytes), np.int64, len(rows))
    starts = offsets_of(vocabulary.spellings.lengths[ids.values])  # Of each token, in the bytes that the ids spell.

    # 1. The ids spell the text itself.
    is_known = (np.diff(starts[ids.offsets]) == data.lengths) & vocabulary.is_faithful
    if vocabulary.is_faithful:
        is_known &= np.fromiter((unicodedata.is_normalized("NFC", text) for text, _ in texts), bool, len(texts))
    spelt_places = starts[ids.offsets[rows]] + places - data.offsets[rows]

    # 2. They spell it but for white space, which prefix spaces add and some special tokens swallow.
    if not is_known[rows].all():
        is_alike, by_ink = _by_ink(vocabulary, data, ids, starts, rows, places)
        spelt_places = np.where(is_known[rows], spelt_places, by_ink)
        is_known |= is_alike
    found = np.searchsorted(starts, spelt_places)
    found[::2] = np.searchsorted(starts, spelt_places[::2], "right") - 1

    # 3. The text up to each edge is tokenized by itself.
    unsure = set()
    for row in np.unique(rows[~is_known[rows]]).tolist():
        own = _by_prefixes(vocabulary, texts[row], ids.slice(row, row + 1), edges[row])
        found[rows == row] = ids.offsets[row] + (0 if own is None else own)
        unsure |= {row} if own is None else set()
    return found.clip(ids.offsets[rows], ids.offsets[rows + 1]), unsure


def _in_bytes(text: str, edges: list[int]) -> list[int]:
    return list(accumulate(len(text[start:end].encode()) for start, end in pairwise([0, *edges])))


def _by_ink(
    vocabulary: Vocabulary, data: Ragged, ids: Ragged, starts: np.ndarray, rows: np.ndarray, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Which rows' ids spell the same ink as their text, and where `places` lie in what they spell."""
    table = vocabulary.spellings
    spelt = Ragged(table.spans(table.offsets[ids.values], table.offsets[ids.values + 1]).values, starts[ids.offsets])
    (text_at, text_ink), (spelt_at, spelt_ink) = _ink(data), _ink(spelt)
    is_alike = pc.equal(text_ink.to_bytes(), spelt_ink.to_bytes()).to_numpy(zero_copy_only=False)
    before = np.searchsorted(text_at[:-1], places) - text_ink.offsets[rows]
    text_left, text_right = _gap(data, text_at, text_ink, rows, before)
    left, right = _gap(spelt, spelt_at, spelt_ink, rows, before)
    is_swallowed = np.isin(np.append(ids.values, -1)[np.searchsorted(starts, left) - 1], vocabulary.hungry)
    # A prefix space stands first in its gap, and counts with the word after it.
    stays_left = (places == text_left) | (is_swallowed & (before > 0))
    return is_alike, np.where(stays_left, left, np.maximum(left, right - (text_right - places)))


def _ink(data: Ragged) -> tuple[np.ndarray, Ragged]:
    """Where the ink is, with one place to spare, and each row's."""
    at = np.flatnonzero(data.values > _SPACE)
    return np.append(at, 0), Ragged(data.values[at], np.searchsorted(at, data.offsets))


def _gap(
    data: Ragged, at: np.ndarray, ink: Ragged, rows: np.ndarray, before: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The start and end of the white space that follows `before` bytes of a row's ink."""
    nth = np.minimum(ink.offsets[rows] + before, ink.offsets[rows + 1])
    left = np.where(nth > ink.offsets[rows], at[nth - 1] + 1, data.offsets[rows])
    return left, np.where(nth < ink.offsets[rows + 1], at[nth], data.offsets[rows + 1])


def _by_prefixes(vocabulary: Vocabulary, whole: Text, ids: Ragged, edges: list[int]) -> np.ndarray | None:
    """None if cutting the text changes more than the one token at the cut."""
    found = []
    for number, edge in enumerate(edges):
        text = Text(whole.text[:edge], [at for at in whole.literals if at < edge])
        prefix = vocabulary.encode([text], pa.array([text.text], pa.large_string()))
        shared = int(shared_lengths(prefix, ids)[0])
        if (left_over := len(prefix.values) - shared) > 1:
            return None
        found.append(shared + left_over * (number % 2))
    return np.array(found, np.int64)


class ChatEncoder:
    """Safe to share between threads. A row depends on its own conversation alone."""

    def __init__(self, spec: TokenizerSpec, options: EncodeOptions, chat: ChatSpec) -> None:
        self.spec, self.options, self.chat = spec, options, chat
        self._templates = _templates(chat)
        self._vocabulary = vocabulary = _vocabulary(spec, options, chat, self._templates)
        self._literals = Literals(() if options.parse_special_tokens else vocabulary.special)
        self._renderers = lru_cache(_MOST_RENDERERS)(self._renderer)

    def __reduce__(self) -> tuple[object, ...]:
        return ChatEncoder, (self.spec, self.options, self.chat)

    def unknown_tokens(self) -> list[str]:
        """What the template writes as control tokens, and the tokenizer would cut into pieces."""
        written = _CONTROL_TOKEN.findall(self._renderers(0, "{}").sample())
        markers = self._vocabulary.markers  # The byte tokenizer has none, and is meant to spell everything out.
        return [token for token in dict.fromkeys(written) if markers and not any(token in each for each in markers)]

    @cached_property
    def restarts(self) -> list[str]:
        """The template's special tokens before which a rendering may be cut, with no change to its ids."""
        sample = self._renderers(0, "{}").sample()
        return [each for each in self._vocabulary.special if each in sample and self._vocabulary.restarts_at(each)]

    def ids_of(self, texts: Sequence[Text]) -> Ragged:
        return self._vocabulary.encode(*_with_array(texts))

    def encode(self, conversations: Sequence[Conversation]) -> Encoded:
        """Neither truncates nor pads. A template that does too much work is a TokcoreError."""
        rendered, edges, refused, left_out = [], [], {}, {}
        for row, conversation in enumerate(conversations):
            try:
                text, own, lost = self.render(conversation)
                if lost:
                    left_out[row] = lost
            except Refused as refusal:
                text, own, refused[row] = Text(""), [], Refused(refusal.reason, refusal.detail)  # Less its frames.
            rendered.append(text)
            edges.append(own)
        texts, array = _with_array(rendered)
        ids = self._vocabulary.encode(texts, array)
        if self.chat.train_on == "all" and not any(edges):
            return Encoded(ids, Ragged.filled(np.int8(1), ids.lengths), refused, left_out)
        places, unsure = _token_edges(self._vocabulary, texts, array, ids, edges)
        trained = _mask_of(ids, places[::2], places[1::2])
        if self.chat.train_on == "all":
            trained = Ragged(1 - trained.values, trained.offsets)
        if not unsure:
            return Encoded(ids, trained, refused, left_out)
        detail = "An answer starts or ends inside a word, and tokcore cannot tell at which token. Use --train-on all."
        lengths = ids.lengths
        lengths[list(unsure)] = 0
        refused |= {row: Refused(NOT_LOCATED, detail) for row in unsure}
        return Encoded(ids.head(lengths), trained.head(lengths), dict(sorted(refused.items())), left_out)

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
        return Renderer(template, self._vocabulary, self._literals, self.chat)


def _with_array(texts: Sequence[Text]) -> tuple[Sequence[Text], pa.Array]:
    try:
        return texts, pa.array([each.text for each in texts], pa.large_string())
    except UnicodeEncodeError:  # JSON can spell half a character.
        return _with_array([each._replace(text=_SURROGATE.sub("\ufffd", each.text)) for each in texts])


def _is_switch(value: Any) -> bool:
    return (
        bool(re.fullmatch(r"\w{0,16}", value))
        if isinstance(value, str)
        else not (value and isinstance(value, list | dict))
    )


def _templates(chat: ChatSpec) -> list[Template]:
    """The first is for conversations without tools, and the last for those with."""
    if "default" not in chat.templates:
        known = ", ".join(sorted(chat.templates)) or "none"
        raise UsageError(f"The tokenizer has no default chat template (it has {known}). Give one with --chat-template.")
    if taken := [name for name in _RESERVED if name in chat.variables]:
        raise UsageError(f"The chat template's variable {taken[0]} is set by tokcore. Leave it out.")
    try:
        today = datetime.fromisoformat(chat.date).replace(tzinfo=None)
    except ValueError:
        raise UsageError(f"The date {chat.date!r} cannot be read. Give one such as 2025-01-31.") from None
    names = [name for name in ("default", "tool_use") if name in chat.templates]
    variables = chat.special_tokens | chat.variables
    found = [
        Template("" if name == "default" else f" {name}", chat.templates[name], variables, today) for name in names
    ]
    read = {name for each in found for name in each.names}
    for name in chat.variables.keys() - read:
        cure = "Mend that --template-var, or leave it out."
        raise UsageError(f"The chat template reads no variable {name}.{suggestion(name, read)} {cure}")
    return found


def _vocabulary(spec: TokenizerSpec, options: EncodeOptions, chat: ChatSpec, templates: list[Template]) -> Vocabulary:
    engine = engine_for(spec, msgspec.structs.replace(options, parse_special_tokens=True))
    if spec.family == "bytes":
        return ByteVocabulary(engine)
    for name, token in chat.special_tokens.items():
        if token and any(name in each.names for each in templates) and engine.find_token(token) is None:
            raise UsageError(
                f"The chat template writes the {name} {token!r}, which is not a token of {spec.name}. "
                "Give the model's tokenizer.json, or a folder that holds it."
            )
    named = set(chat.special_tokens.values())
    if spec.family == "sentencepiece":
        source = "\n".join(each.source for each in templates)
        return SentencePieceVocabulary(spec.read_files()["*.model"], spec.name, named, source)
    if isinstance(engine, HuggingFaceEngine):
        return HuggingFaceVocabulary(engine, named, protects=not options.parse_special_tokens)
    raise UsageError(f"{spec.name} cannot tokenize conversations. Use a Hugging Face or SentencePiece tokenizer.")


def encode_completions(encoder: FramedEncoder, prompts: pa.Array, completions: pa.Array) -> Encoded:
    """The ids and mask that TRL's SFTTrainer gives a prompt and a completion that are strings.

    The two are tokenized as one text, inside the tokenizer's markers, and end in one EOS. Nothing is truncated.

    The loss starts at the first token that the prompt alone does not give. So a token that holds the end of the prompt
    and the start of the completion is trained, as in TRL.
    """
    before, whole, after = completed(encoder, prompts, completions)
    shared = shared_lengths(encoder.engine.encode_in_slices(prompts), whole)
    ids: Ragged = join_rows([before, whole, after])
    return Encoded(ids, _mask_of(ids, ids.offsets[:-1] + len(before) + shared, ids.offsets[1:]), {}, {})


def markers_of(encoder: FramedEncoder) -> tuple[np.ndarray, np.ndarray]:
    """The ids that go before a string and after it."""
    if encoder.engine.width != 1:
        raise UsageError(f"{encoder.spec.name} gives several ids for a token, which cannot be labels. Use another.")
    markers = Markers() if encoder.options.no_special_tokens else encoder.engine.markers
    return np.array(markers.before, np.int32), np.array(markers.after, np.int32)


def completed(
    encoder: FramedEncoder, prompts: pa.Array, completions: pa.Array
) -> tuple[np.ndarray, Ragged, np.ndarray]:
    """The ids of each prompt with its completion, between the markers that go before them and those that end them."""
    engine, eos, (before, after) = encoder.engine, encoder.framing.eos, markers_of(encoder)
    if eos is None and not after.size:
        raise UsageError(
            f"The tokenizer {encoder.spec.name} states no EOS token to end a completion. Name one with --eos-token."
        )
    prompts, completions = prompts.cast(pa.large_string()), completions.cast(pa.large_string())
    if eos is not None:
        spelt = engine.decode([eos]).strip()  # type: ignore[list-item]
        is_ended = pc.ends_with(completions, spelt) if spelt else False
        completions = pc.if_else(is_ended, pc.utf8_slice_codeunits(completions, 0, -len(spelt)), completions)
        after = after if eos in after else np.insert(after, 0, eos)
    whole = pc.binary_join_element_wise(prompts, completions, pa.scalar("", pa.large_string()))
    return before, engine.encode_in_slices(whole), after


class Masker:
    """Gives each conversation of a block its ids and its loss mask."""

    def __init__(self, encoder: FramedEncoder, chat: ChatSpec) -> None:
        self._encoder, self._spec = encoder, chat

    @cached_property
    def chat(self) -> ChatEncoder:
        """Made when it is first needed, since a template's faults do not concern prompts that are strings."""
        if not self._spec.templates:
            raise no_template(self._encoder.spec.name)
        return ChatEncoder(self._encoder.spec, self._encoder.options, self._spec)

    def frame(self, block: Block) -> tuple[Block, Framed]:
        """The records that have something to train on, and their tokens."""
        outcomes = exchanges_in(block.records, Kind(self._spec.as_chat))
        ids, trained, left_out = self._encode(outcomes)
        limit, starts = self._encoder.options.max_length, ids.offsets[:-1]
        kept = whole_answers(trained, limit) if limit else ids.lengths
        is_useful, is_sound = (
            _teaches(trained, kept),
            np.array([not isinstance(each, Refused) for each in outcomes], bool),
        )
        faults = {"nothing_to_train": ~(_teaches(trained, ids.lengths) if limit else is_useful), "too_long": ~is_useful}
        block = without_refused(block, outcomes).drop({reason: fault[is_sound] for reason, fault in faults.items()})
        block = with_losses(block, left_out, is_useful)
        starts, lengths = starts[is_useful], kept[is_useful]
        parts = {IDS: [ids.spans(starts, starts + lengths)], TRAINED: [trained.spans(starts, starts + lengths)]}
        return block, self._encoder.framing.joined(parts, lengths, lengths < ids.lengths[is_useful])

    def _encode(self, outcomes: list[Exchange | Refused]) -> tuple[Ragged, Ragged, dict[int, Counter[str]]]:
        """A row for each record. One that is refused gets an empty row, and its refusal is put into `outcomes`."""
        starts, ends = np.zeros((2, len(outcomes)), np.int64)
        ids, trained = [np.zeros(0, np.int32)], [np.zeros(0, np.int8)]
        left_out: dict[int, Counter[str]] = {}
        encoders: dict[type, Callable[[list[Any]], Encoded]] = {
            Conversation: self._encode_conversations,
            Completion: self._encode_completions,
        }
        for kind, encode in encoders.items():
            if rows := [row for row, each in enumerate(outcomes) if isinstance(each, kind)]:
                encoded = encode([outcomes[row] for row in rows])
                offsets = encoded.ids.offsets + sum(map(len, ids))
                starts[rows], ends[rows] = offsets[:-1], offsets[1:]
                ids.append(encoded.ids.values)
                trained.append(encoded.trained.values.astype(np.int8))
                for index, refusal in encoded.refused.items():
                    outcomes[rows[index]] = refusal
                left_out |= {rows[index]: parts for index, parts in encoded.left_out.items()}
        whole = np.array([0, sum(map(len, ids))])
        all_ids, all_trained = (Ragged(np.concatenate(parts), whole) for parts in (ids, trained))
        return all_ids.spans(starts, ends), all_trained.spans(starts, ends), left_out

    def _encode_conversations(self, conversations: Sequence[Conversation]) -> Encoded:
        return self.chat.encode(conversations)

    def _encode_completions(self, completions: Sequence[Completion]) -> Encoded:
        prompts, answers = (
            pa.array(texts, pa.string()) for texts in zip(*map(Completion.parted, completions), strict=True)
        )
        encoded = encode_completions(self._encoder, prompts, answers)
        marks = np.int8(1) if self._spec.train_on == "all" else encoded.trained.values
        is_said = np.repeat(count_words(answers, enough=1) > 0, encoded.ids.lengths)  # An empty answer has no loss.
        return encoded._replace(trained=Ragged(marks * is_said, encoded.ids.offsets))


def with_losses(block: Block, left_out: dict[int, Counter[str]], is_written: np.ndarray) -> Block:
    lost = sum((parts for row, parts in left_out.items() if is_written[row]), Counter[str]())
    return replace(block, counts=block.counts + Counts(left_out=lost))


def _teaches(trained: Ragged, lengths: np.ndarray) -> np.ndarray:
    """Whether so many tokens of each row have a loss. Nothing comes before the first, so a model cannot learn it."""
    starts = trained.offsets[:-1]
    marks = trained.spans(starts + np.minimum(lengths, 1), starts + lengths)
    return marks.sums(marks.values > 0) > 0
