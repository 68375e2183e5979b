"""A prompt and its completion, as two strings, to the ids and mask that TRL's SFTTrainer gives them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.errors import UsageError
from tokcore.core.ragged import Ragged, join_rows
from tokcore.encoders.chat.encoded import Encoded, mask_of, shared_lengths
from tokcore.encoders.chat.vocabulary import in_slices
from tokcore.encoders.encoder import FramedEncoder


def encode_completions(encoder: FramedEncoder, prompts: pa.Array, completions: pa.Array) -> Encoded:
    """The two are tokenized as one text, inside the tokenizer's markers, and end in one EOS. Nothing is truncated.

    The loss starts at the first token that the prompt alone does not give. So a token that holds the end of the prompt
    and the start of the completion is trained, as in TRL.
    """
    engine, eos = encoder.engine, encoder.framing.eos
    if engine.width != 1:
        raise UsageError(f"{encoder.spec.name} gives several ids for a token, which cannot be labels. Use another.")
    before, after = ((), ()) if encoder.options.no_special_tokens else (engine.markers.before, engine.markers.after)
    if eos is None and not after:
        raise UsageError(
            f"The tokenizer {encoder.spec.name} states no EOS token to end a completion. Name one with --eos-token."
        )
    prompts, completions = prompts.cast(pa.large_string()), completions.cast(pa.large_string())
    if eos is not None:
        spelt = engine.decode([eos]).strip()  # type: ignore[list-item]
        is_ended = pc.ends_with(completions, spelt) if spelt else False
        completions = pc.if_else(is_ended, pc.utf8_slice_codeunits(completions, 0, -len(spelt)), completions)
        after = after if eos in after else (eos, *after)
    whole = in_slices(engine, pc.binary_join_element_wise(prompts, completions, pa.scalar("", pa.large_string())))
    shared = shared_lengths(in_slices(engine, prompts), whole)
    ids: Ragged = join_rows([np.array(before, np.int32), whole, np.array(after, np.int32)])
    return Encoded(ids, mask_of(ids, ids.offsets[:-1] + len(before) + shared, ids.offsets[1:]), {}, {})
