"""Gives ids to a prompt and to each side that answers it: two in a pair, one for KTO, and none for GRPO.

They are the ids of TRL's trainers. The prompt is tokenized alone and with each side, and all are cut where one of them
first differs from the prompt. A record is one sequence of these parts, with each token's part beside it.
"""

from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np
import pyarrow.compute as pc

from tokcore.chat.conversation import Conversation, Refused
from tokcore.chat.encoder import Encoded, Masker, completed, markers_of, shared_lengths, with_losses
from tokcore.chat.exchanges import Completion, Kind, exchanges_in, without_refused
from tokcore.chat.settings import ChatSpec
from tokcore.chat.verdicts import EQUAL_SIDES, with_verdicts
from tokcore.chat.vocabulary import Text
from tokcore.core.blocks import Block, arrow_strings
from tokcore.core.columns import IDS, PART, TRAINED
from tokcore.core.ragged import Ragged, join_rows
from tokcore.encoders.encoder import Framed, FramedEncoder


class SidesEncoder(Masker):
    """What it encodes has each token's part in place of a mask: 0 for the prompt, and then 1 and 2."""

    def __init__(self, encoder: FramedEncoder, chat: ChatSpec, parts: tuple[str, ...]) -> None:
        # A side is trained whole, so there is no need to find its turns.
        super().__init__(encoder, msgspec.structs.replace(chat, train_on="all"))
        self._kind, self._count = Kind(chat.as_chat, parts), len(parts)

    def frame(self, block: Block) -> tuple[Block, Framed]:
        """A verdict is on the whole of a side, so a record that is too long is dropped and never cut."""
        outcomes = exchanges_in(block.records, self._kind)
        ids, numbers, left_out = self._encode(outcomes)
        faults = self._faults([ids.where(numbers.values == number) for number in range(self._count)])
        is_sound = np.array([not isinstance(each, Refused) for each in outcomes], bool)
        is_kept = is_sound & ~np.any(list(faults.values()), axis=0)
        block = without_refused(block, outcomes).drop({reason: fault[is_sound] for reason, fault in faults.items()})
        ids, numbers = (each.spans(ids.offsets[:-1][is_kept], ids.offsets[1:][is_kept]) for each in (ids, numbers))
        columns = {IDS: ids, PART: numbers}
        if self._count > 1:
            columns[TRAINED] = Ragged(np.minimum(numbers.values, 1), numbers.offsets)
            parts = [ids.where(numbers.values == number) for number in range(self._count)]
            block = with_verdicts(block, [each.to_bytes() for each in parts], [each.lengths for each in parts])
        return with_losses(block, left_out, is_kept), Framed(columns, ids.lengths, np.zeros(len(ids), bool))

    def _faults(self, parts: list[Ragged]) -> dict[str, np.ndarray]:
        prompt, *sides = parts
        room = (self._encoder.options.max_length or np.iinfo(np.int64).max) - prompt.lengths
        faults = {}
        if len(sides) > 1:
            shown = (each.head(np.clip(room, 0, each.lengths)).to_bytes() for each in sides)
            faults[EQUAL_SIDES] = pc.equal(*shown).to_numpy(zero_copy_only=False) & (room > 0)
        if sides:
            faults["nothing_to_train"] = np.any([each.lengths == 0 for each in sides], axis=0)
        return faults | {"too_long": np.any([room < 0, *(each.lengths > room for each in sides)], axis=0)}

    def _encode_conversations(self, conversations: Sequence[Conversation]) -> Encoded:
        rows, refused, left_out = [], {}, {}
        for row, conversation in enumerate(conversations):
            try:
                texts, lost = self._rendered(conversation)
                if lost:
                    left_out[row] = lost
            except Refused as refusal:
                texts, refused[row] = [Text("")] * self._count, Refused(refusal.reason, refusal.detail)
            rows.append(_with_head_apart(texts, self.chat.restarts))
        head, prompt, *wholes = (self.chat.ids_of(texts) for texts in zip(*rows, strict=True))
        return Encoded(*_in_parts(head, prompt, wholes), refused, left_out)

    def _rendered(self, conversation: Conversation) -> tuple[list[Text], Counter[str]]:
        """The prompt as the model gets it, and the prompt with each side. Also what the template left out of any."""
        prompt, *sides = conversation.parted()
        tools, variables = conversation.tools, conversation.variables
        asked = self.chat.render(Conversation(prompt, tools, variables=variables, awaits_answer=True))
        texts, lost = [asked.text], asked.left_out
        for side in sides:
            whole = self.chat.render(Conversation(prompt + side, tools, variables=variables))
            texts.append(whole.text)
            lost = lost | whole.left_out if whole.left_out else lost
        return texts, lost

    def _encode_completions(self, completions: Sequence[Completion]) -> Encoded:
        prompts, *sides = (arrow_strings(texts)[0] for texts in zip(*map(Completion.parted, completions), strict=True))
        (before, after), bare = markers_of(self._encoder), self._encoder.engine.encode_in_slices(prompts)
        wholes = [join_rows(completed(self._encoder, prompts, each)[1:]) for each in sides]
        return Encoded(*_in_parts(before, bare if sides else join_rows([bare, after]), wholes), {}, {})


def _with_head_apart(texts: list[Text], restarts: Sequence[str]) -> list[Text]:
    """The beginning that the renderings share, so that it is tokenized only once, and then the rest of each."""
    prompt = texts[0].text
    cut, token = max(((prompt.rfind(each), each) for each in restarts), default=(0, ""))
    shared = prompt[: cut + len(token)]
    if cut <= 0 or any(each.literals or not each.text.startswith(shared) for each in texts):
        return [Text(""), *texts]
    return [Text(prompt[:cut]), *(Text(each.text[cut:]) for each in texts)]


def _in_parts(head: Ragged | np.ndarray, prompt: Ragged, wholes: Sequence[Ragged]) -> tuple[Ragged, Ragged]:
    """The parts end to end, and each token's part. `head` comes before the prompt, and before each of `wholes`."""
    shared = np.min([prompt.lengths, *(shared_lengths(prompt, each) for each in wholes)], axis=0)
    parts = [join_rows([head, prompt.head(shared)])]
    parts += [each.spans(each.offsets[:-1] + shared, each.offsets[1:]) for each in wholes]
    return join_rows(parts), join_rows(Ragged.filled(np.int8(n), each.lengths) for n, each in enumerate(parts))
