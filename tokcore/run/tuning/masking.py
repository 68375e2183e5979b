"""Gives each conversation of a block its ids and its loss mask."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from tokcore.core.answers import whole_answers
from tokcore.core.blocks import Block
from tokcore.core.columns import IDS, TRAINED
from tokcore.core.counts import Counts
from tokcore.core.ragged import Ragged
from tokcore.core.words import count_words
from tokcore.encoders.chat.completions import encode_completions
from tokcore.encoders.chat.conversation import Conversation
from tokcore.encoders.chat.encoded import Encoded
from tokcore.encoders.chat.encoder import ChatEncoder
from tokcore.encoders.chat.refusals import Refused
from tokcore.encoders.chat.spec import ChatSpec
from tokcore.encoders.encoder import FramedEncoder
from tokcore.encoders.framing import Framed
from tokcore.run.tuning.exchanges import Completion, Exchange, exchanges_in, without_refused
from tokcore.run.tuning.settings import no_template


class Masker:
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
        outcomes = exchanges_in(block.records, self._spec.as_chat)
        ids, trained, left_out = self._encode(outcomes)
        limit, starts = self._encoder.options.max_length, ids.offsets[:-1]
        kept = whole_answers(trained, limit) if limit else ids.lengths
        is_useful, is_sound = (
            _teaches(trained, kept),
            np.array([not isinstance(each, Refused) for each in outcomes], bool),
        )
        faults = {"nothing_to_train": ~(_teaches(trained, ids.lengths) if limit else is_useful), "too_long": ~is_useful}
        block = without_refused(block, outcomes).drop({reason: fault[is_sound] for reason, fault in faults.items()})
        lost = sum((parts for row, parts in left_out.items() if is_useful[row]), Counter[str]())
        block = replace(block, counts=block.counts + Counts(left_out=lost))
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
        prompts, answers = (pa.array(texts, pa.string()) for texts in zip(*completions, strict=True))
        encoded = encode_completions(self._encoder, prompts, answers)
        marks = np.int8(1) if self._spec.train_on == "all" else encoded.trained.values
        is_said = np.repeat(count_words(answers, enough=1) > 0, encoded.ids.lengths)  # An empty answer has no loss.
        return encoded._replace(trained=Ragged(marks * is_said, encoded.ids.offsets))


def _teaches(trained: Ragged, lengths: np.ndarray) -> np.ndarray:
    """Whether so many tokens of each row have a loss. Nothing comes before the first, so a model cannot learn it."""
    starts = trained.offsets[:-1]
    marks = trained.spans(starts + np.minimum(lengths, 1), starts + lengths)
    return marks.sums(marks.values > 0) > 0
