"""Gives ids to a prompt and to each side that answers it: two in a pair, one for KTO, and none for GRPO.

They are the ids of TRL's trainers. The prompt is tokenized alone and with each side, and all are cut where one of them
first differs from the prompt. A record is one sequence of these parts, with each token's part beside it.
"""

from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.chat.conversation import Conversation, attempts
from tokcore.chat.encoder import Encoded, Masker, encode_completions, in_parts
from tokcore.chat.settings import ChatSpec
from tokcore.chat.verdicts import EQUAL_SIDES, with_verdicts
from tokcore.chat.vocabulary import Text
from tokcore.core.blocks import Block
from tokcore.core.columns import IDS, PART, TRAINED
from tokcore.core.ragged import Ragged
from tokcore.encoders.encoder import Framed, FramedEncoder


class SidesEncoder(Masker):
    """What it encodes has each token's part in place of a mask: 0 for the prompt, and then 1 and 2."""

    def __init__(self, encoder: FramedEncoder, chat: ChatSpec, parts: tuple[str, ...]) -> None:
        # A side is trained whole, so there is no need to find its turns.
        super().__init__(encoder, msgspec.structs.replace(chat, train_on="all"), parts)

    def _parted(self, ids: Ragged, numbers: Ragged) -> list[Ragged]:
        return [ids.where(numbers.values == number) for number in range(len(self._kind.parts))]

    def _framed(self, block: Block, ids: Ragged, numbers: Ragged) -> tuple[Block, Framed]:
        columns = {IDS: ids, PART: numbers}
        if len(self._kind.parts) > 1:
            columns[TRAINED] = Ragged(np.minimum(numbers.values, 1), numbers.offsets)
            parts = self._parted(ids, numbers)
            block = with_verdicts(block, [each.to_bytes() for each in parts], [each.lengths for each in parts])
        return block, Framed(columns, ids.lengths, np.zeros(len(ids), bool))

    def _faults(self, ids: Ragged, numbers: Ragged) -> dict[str, np.ndarray]:
        """A verdict is on the whole of a side, so a record that is too long is dropped and never cut."""
        prompt, *sides = self._parted(ids, numbers)
        room = (self._encoder.options.max_length or np.iinfo(np.int64).max) - prompt.lengths
        faults = {}
        if len(sides) > 1:
            shown = (each.head(np.clip(room, 0, each.lengths)).to_bytes() for each in sides)
            faults[EQUAL_SIDES] = pc.equal(*shown).to_numpy(zero_copy_only=False) & (room > 0)
        if sides:
            faults["nothing_to_train"] = np.any([each.lengths == 0 for each in sides], axis=0)
        return faults | {"too_long": np.any([room < 0, *(each.lengths > room for each in sides)], axis=0)}

    def _encode_strings(self, prompts: pa.Array, *sides: pa.Array) -> Encoded:
        return encode_completions(self._encoder, prompts, *sides)

    def _encode_conversations(self, conversations: Sequence[Conversation]) -> Encoded:
        rendered, refused = attempts(self._rendered, conversations)
        nothing = [Text("")] * (1 + len(self._kind.parts))
        rows = [rendered[row][0] if row in rendered else nothing for row in range(len(conversations))]
        head, prompt, *wholes = map(self.chat.vocabulary.encode, zip(*rows, strict=True))
        left_out = {row: lost for row, (_, lost) in rendered.items() if lost}
        return in_parts(head, prompt, wholes)._replace(refused=refused, left_out=left_out)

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
        return _with_head_apart(texts, self.chat.restarts), lost


def _with_head_apart(texts: list[Text], restarts: Sequence[str]) -> list[Text]:
    """The beginning that the renderings share, so that it is tokenized only once, and then the rest of each."""
    prompt = texts[0].text
    cut, token = max(((prompt.rfind(each), each) for each in restarts), default=(0, ""))
    shared = prompt[: cut + len(token)]
    if cut <= 0 or any(each.literals or not each.text.startswith(shared) for each in texts):
        return [Text(""), *texts]
    return [Text(prompt[:cut]), *(Text(each.text[cut:]) for each in texts)]
