"""Adds token sequences to a block of texts, and notices input that spells special tokens."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import msgspec
import numpy as np
import pyarrow as pa

from tokcore.chat.settings import PLAIN, Tuning
from tokcore.chat.tags import TagEncoder
from tokcore.core.blocks import Block, reject_row
from tokcore.core.columns import (
    COMPLETION,
    FURTHER_TEXTS,
    INPUT,
    LENGTH,
    MASK,
    PAIR,
    PART,
    TAGS,
    TEXT,
    TRAINED,
    TYPE_IDS,
    WORDS,
    FurtherText,
    TokenSequence,
    text_columns,
)
from tokcore.core.counts import Counts, in_job
from tokcore.core.errors import InputError, UsageError, cause_of, cited, printable
from tokcore.core.ragged import Ragged, join_padded, leading_ones
from tokcore.core.words import count_words
from tokcore.encoders.encoder import Framed, FramedEncoder
from tokcore.encoders.engine import UnencodableText
from tokcore.encoders.options import EncodeOptions
from tokcore.sources.options import ReadOptions

_IDS_IN_A_BLOCK = 2 << 20  # Padding can make a block a thousand times larger, and ELMo's rows forty times.
_BYTES_A_WORD = 6
_LIKE_A_TOKEN = re.compile(r"<[^<>\s]{1,60}>|\[[^\[\]\s]{1,40}\]")
_RECORDS, _CHARS = 16, 2000  # Of each block, and at each end of a text.


def sequences_of(reading: ReadOptions, options: EncodeOptions, tuning: Tuning) -> tuple[TokenSequence, ...]:
    """Those that a `BlockTokenizer` gives to records which were read so."""
    has = {
        MASK: options.pad,
        TYPE_IDS: reading.pair_field,
        TRAINED: tuning.chat and len(reading.parts) != 1,  # A prompt alone has nothing to learn.
        TAGS: reading.word_label_field,
        PART: reading.parts,
    }
    length = options.max_length if options.pad else None
    main = INPUT.with_only([name for name, is_there in has.items() if is_there]).padded(length)
    further = (each for each in FURTHER_TEXTS if getattr(reading, each.option))
    return main, *(each.sequence.padded(length and (tuning.max_length_of(each.role) or length)) for each in further)


class BlockTokenizer:
    """Safe to share between threads."""

    def __init__(self, encoder: FramedEncoder, tuning: Tuning = PLAIN, job_bytes: int = 0) -> None:
        self._job_bytes = job_bytes
        self._encoder = encoder
        self._further = [_FurtherEncoder(each, encoder, tuning) for each in FURTHER_TEXTS]
        self._tuning, self._spelt = tuning, _SpeltTokens(encoder)
        self._frame_main, self._tagger = self._frame_texts, TagEncoder(encoder, tuning.may_lose_words)
        if tuning.chat:
            from tokcore.chat.encoder import Masker  # These import Jinja2.
            from tokcore.chat.sides import SidesEncoder

            chat = tuning.chat
            self._masker = SidesEncoder(encoder, chat, tuning.parts) if tuning.parts else Masker(encoder, chat)
            self._frame_main = self._masker.frame

    def require_fit(self, reading: ReadOptions) -> None:
        """Refuses, before any work, records that this tokenizer cannot make."""
        if reading.pair_field:
            self._encoder.framing.pair_layout()
        for each in self._further:
            if getattr(reading, each.text.option):
                each.encoder()
        chat = self._tuning.chat
        if chat and (reading.chat_field or chat.as_chat):
            unknown = self._masker.chat.unknown_tokens()
            # A model's own template may spell its markers out, as Zephyr's does. The model has learnt them so.
            if unknown and self._tuning.has_other_template and "control_tokens" not in chat.allow_loss:
                raise UsageError(
                    f"The chat template writes {', '.join(unknown[:3])}, which {self._encoder.spec.name} has no token "
                    "for and would cut into pieces. Give the tokenizer that goes with the template. If the model is to "
                    "learn the pieces, give --allow-loss control_tokens."
                )

    def __call__(self, block: Block) -> Iterator[Block]:
        options = self._encoder.options
        block = block.made_with(tokenizing=options, tokenizer=self._encoder.record)
        width, texts = self._encoder.engine.width, block.records[TEXT]
        tokens = options.max_length if options.pad and options.max_length else 0
        if width > 1:
            tokens = max(tokens, len(Ragged.from_bytes(texts).values) // (_BYTES_A_WORD * max(len(texts), 1)))
        for part in block.in_parts(max(1, _IDS_IN_A_BLOCK // (tokens * width))) if tokens else [block]:
            with in_job(self._job_bytes) as uses:
                part = self._with_ids(part)
            counts = part.counts + Counts(spelt=self._spelt.count(part.records))
            yield replace(part, counts=counts, history=part.history._replace(engines=uses))

    def _frame(self, block: Block) -> tuple[Block, Framed]:
        further = [each for each in self._further if each.text.column in block.records.schema.names]
        for each in further:
            block = each.without_blank(block)
        block, framed = self._frame_main(block)
        for each in further:
            framed = each.added_to(framed, block.records)
        return block, framed

    def _frame_texts(self, block: Block) -> tuple[Block, Framed]:
        records = block.records
        if WORDS in records.schema.names:
            return self._tagger.frame(block)
        return block, self._encoder.frame(records[TEXT], records[PAIR] if PAIR in records.schema.names else None)

    def _with_ids(self, block: Block) -> Block:
        try:
            block, framed = self._frame(block)
        except UnencodableText:
            block, framed = self._frame(self._without_unencodable(block))
        records = block.records.append_column(LENGTH, pa.array(framed.lengths, pa.int32()))
        for name, tokens in framed.columns.items():
            records = records.append_column(name, tokens.to_arrow())
        counts = Counts(truncated=int(np.count_nonzero(framed.truncated)), unknown=self._count_unknown(framed))
        return replace(block, records=records, counts=block.counts + counts)

    def _count_unknown(self, framed: Framed) -> int:
        unknown = self._encoder.engine.markers.unknown
        if not unknown:
            return 0
        # Some models pad with their unknown token.
        ids = (framed.ids.head(framed.lengths) if self._encoder.framing.pad in (unknown.start,) else framed.ids).values
        return int(np.count_nonzero((ids >= unknown.start) & (ids < unknown.stop)))

    def _without_unencodable(self, block: Block) -> Block:
        rejects = {}
        for row in range(len(block.records)):
            try:
                self._frame(replace(block, records=block.records.slice(row, 1)))
            except UnencodableText as error:
                detail = f"the tokenizer refuses it ({cited(cause_of(error))})."
                rejects[row] = reject_row(block, row, "unencodable", detail)
        return block.rejecting(rejects)


class _FurtherEncoder:
    """Makes the sequence of a `FurtherText`, such as a target. It is padded if the main one is."""

    def __init__(self, text: FurtherText, main: FramedEncoder, tuning: Tuning) -> None:
        self.text, self._main = text, main
        self._limit = tuning.max_length_of(text.role) or main.options.max_length

    def encoder(self) -> FramedEncoder:
        """The main text's, but with this one's limit and without padding."""
        spec = self._main.spec
        if self._main.engine.width > 1:
            raise UsageError(f"{spec.name} gives rows of characters, which are no labels. Use another tokenizer.")
        try:
            return FramedEncoder(spec, msgspec.structs.replace(self._main.options, max_length=self._limit, pad=False))
        except UsageError:
            raise UsageError(
                f"--max-{self.text.role}-length {self._limit} leaves no room beside the markers. Give more."
            ) from None

    def without_blank(self, block: Block) -> Block:
        return block.drop({self.text.if_blank: count_words(block.records[self.text.column], enough=1) == 0})

    def added_to(self, framed: Framed, records: pa.RecordBatch) -> Framed:
        own, sequence = self.encoder().frame(records[self.text.column]), self.text.sequence
        columns = {sequence.name: own.ids}
        if self._main.options.pad and self._limit:
            padding = sequence.padding_of(sequence.name, self._main.framing.pad)
            columns[sequence.name] = padded = join_padded([own.ids], padding, self._limit - own.lengths)
            if sequence.attention_mask:
                columns[sequence.attention_mask] = leading_ones(own.lengths, padded.lengths)
        return Framed(framed.columns | columns, framed.lengths, framed.truncated | own.truncated)


class _SpeltTokens:
    """Finds texts that spell a special token which would stay text, as chats that were rendered already do."""

    def __init__(self, encoder: FramedEncoder) -> None:
        self._encoder = encoder
        self._is_special = lru_cache(4096)(self._stays_text)

    def count(self, records: pa.RecordBatch) -> dict[str, int]:
        """About how many of the records spell one, by the first that they spell."""
        if self._encoder.options.parse_special_tokens or not self._encoder.spec.files or not records:
            return {}
        rows = np.linspace(0, len(records) - 1, min(len(records), _RECORDS)).astype(np.int64)
        columns = [records[name].take(rows).to_pylist() for name in text_columns() if name in records.schema.names]
        is_completion = COMPLETION in records.schema.names
        found = Counter(filter(None, (self._first_in(texts, is_completion) for texts in zip(*columns, strict=True))))
        return {token: round(count * len(records) / len(rows)) for token, count in found.items()}

    def _first_in(self, texts: tuple[str, ...], is_completion: bool) -> str | None:
        ends = " ".join(text if len(text) <= 2 * _CHARS else f"{text[:_CHARS]} {text[-_CHARS:]}" for text in texts)
        tokens = list(filter(self._is_special, _LIKE_A_TOKEN.findall(ends)))
        if is_completion and tokens and ends.endswith(tokens[-1]) and self._is_eos(tokens[-1]):
            tokens.pop()  # It becomes the EOS that ends every completion.
        return tokens[0] if tokens else None

    def _is_eos(self, token: str) -> bool:
        return self._encoder.engine.find_token(token) == self._encoder.framing.eos

    def _stays_text(self, text: str) -> bool:
        engine = self._encoder.engine
        token = engine.find_token(text)
        return isinstance(token, int) and token not in engine.encode_bare(pa.array([text])).values


def commonly_spelt(counts: Counts) -> str | None:
    """The commonest token, if most of the written records spell one."""
    if 2 * sum(counts.spelt.values()) <= counts.written:
        return None
    return printable(max(counts.spelt, key=counts.spelt.__getitem__))


def require_decision(counts: Counts, parse_special_tokens: bool | None) -> None:
    if parse_special_tokens is None and (token := commonly_spelt(counts)):
        raise InputError(
            f"Most records spell a special token, such as {token}, which would be cut up like any other text. Nothing "
            "was published. Give --parse-special-tokens to make it the token, or --no-parse-special-tokens to keep "
            "it text."
        )
