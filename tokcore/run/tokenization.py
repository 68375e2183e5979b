"""Adds ids to a block of text."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pyarrow as pa

from tokcore.chat.exchanges import Targets
from tokcore.chat.settings import PLAIN, Tuning
from tokcore.core.blocks import Block, reject_row
from tokcore.core.columns import COMPLETION, LENGTH, PAIR, TARGET_TEXT, TEXT
from tokcore.core.counts import Counts, in_job
from tokcore.core.errors import InputError, UsageError, cause_of, cited, printable
from tokcore.core.ragged import Ragged
from tokcore.encoders.encoder import Framed, FramedEncoder
from tokcore.encoders.engine import UnencodableText
from tokcore.sources.options import ReadOptions

# Notices input that spells special tokens, such as chats that were rendered already, where they would stay text.

_LIKE_A_TOKEN = re.compile(r"<[^<>\s]{1,60}>|\[[^\[\]\s]{1,40}\]")
_RECORDS, _CHARS = 16, 2000  # Of each block, and at each end of a text.


class SpeltTokens:
    def __init__(self, encoder: FramedEncoder) -> None:
        self._encoder = encoder
        self._is_special = lru_cache(4096)(self._stays_text)

    def count(self, records: pa.RecordBatch) -> dict[str, int]:
        """About how many of the records spell one, by the first that they spell."""
        if self._encoder.options.parse_special_tokens or not self._encoder.spec.files or not records:
            return {}
        rows = np.linspace(0, len(records) - 1, min(len(records), _RECORDS)).astype(np.int64)
        columns = [
            records[name].take(rows).to_pylist() for name in (TEXT, PAIR, TARGET_TEXT) if name in records.schema.names
        ]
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


_IDS_IN_A_BLOCK = 2 << 20  # Padding can make a block a thousand times larger, and ELMo's rows forty times.
_BYTES_A_WORD = 6


class BlockTokenizer:
    """Safe to share between threads."""

    def __init__(self, encoder: FramedEncoder, tuning: Tuning = PLAIN, job_bytes: int = 0) -> None:
        self._job_bytes = job_bytes
        self._encoder, self._targets = encoder, Targets(encoder, tuning.max_target_length)
        self._tuning, self._spelt = tuning, SpeltTokens(encoder)
        self._frame = self._frame_texts
        if tuning.chat:
            from tokcore.chat.encoder import Masker  # It imports Jinja2.

            self._masker = Masker(encoder, tuning.chat)
            self._frame = self._masker.frame

    def require_fit(self, reading: ReadOptions) -> None:
        """Refuses, before any work, records that this tokenizer cannot make."""
        if reading.pair_field:
            self._encoder.framing.pair_layout()
        if reading.target_field:
            self._targets.encoder()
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
            yield replace(part, counts=part.counts + Counts(spelt=self._spelt.count(part.records)), engines=uses)

    def _frame_texts(self, block: Block) -> tuple[Block, Framed]:
        names = block.records.schema.names
        if TARGET_TEXT in names:
            block = self._targets.without_blank(block)
        records = block.records
        framed = self._encoder.frame(records[TEXT], records[PAIR] if PAIR in names else None)
        return block, self._targets.added_to(framed, records[TARGET_TEXT]) if TARGET_TEXT in names else framed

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
        wanted = np.ones(len(block.records), bool)
        rejects = []
        for row in range(len(block.records)):
            try:
                self._frame(replace(block, records=block.records.slice(row, 1)))
            except UnencodableText as error:
                wanted[row] = False
                rejects.append(
                    reject_row(block, row, "unencodable", f"the tokenizer refuses it ({cited(cause_of(error))}).")
                )
        return replace(block, records=block.records.filter(wanted)).with_rejects(rejects)
