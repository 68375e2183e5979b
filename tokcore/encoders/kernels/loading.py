"""Decides whether a kernel is worth loading, and loads it. Until then numba is not imported."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from tokcore.core.errors import cause_of
from tokcore.encoders.hf.probing import probes_for
from tokcore.encoders.hf.reference import COMPILES, Reference
from tokcore.encoders.kernels.plan import (
    BYTE_LEVEL,
    METASPACE_BPE,
    SWITCH,
    UNIGRAM,
    WORDPIECE,
    Plan,
    UnsupportedError,
    are_switched_off,
    plan_for,
)

if TYPE_CHECKING:
    from tokcore.encoders.kernels.engine import KernelEngine

# Bytes of text on which a kernel saves about the time that numba takes to load. tokenizers 0.2x is far slower than 1.x.
WORTH_LOADING = {WORDPIECE: 24 << 20, UNIGRAM: 8 << 20, METASPACE_BPE: 32 << 20, BYTE_LEVEL: 96 << 20}
if not COMPILES:
    WORTH_LOADING = dict.fromkeys(WORTH_LOADING, 4 << 20)


class KernelLoader:
    """For one thread at a time."""

    def __init__(self, definition: dict[str, Any], parse_special_tokens: bool, reference: Reference) -> None:
        self._definition, self._parse, self._reference = definition, parse_special_tokens, reference
        self.obstacle = ""  # Why no kernel can run, once that is known.

    @cached_property
    def plan(self) -> Plan | None:
        if are_switched_off():
            self.obstacle = f"{SWITCH} is set"
            return None
        try:
            return plan_for(self._definition)
        except UnsupportedError as error:
            self.obstacle = f"no kernel takes {error}"
        except KeyError as error:  # The reference has a default for it, which a kernel must not guess.
            self.obstacle = f"no kernel takes a tokenizer.json that leaves out {error}"
        return None

    def repays(self, size: int) -> bool:
        return self.plan is not None and size >= WORTH_LOADING[self.plan.family]

    @cached_property
    def engine(self) -> "KernelEngine | None":
        assert self.plan
        probes = probes_for(self._definition)
        try:
            from tokcore.encoders.kernels.engine import KernelEngine

            engine = KernelEngine(self.plan, self._parse, self._reference)
            if engine.encode_unchecked(pa.array(probes)).to_arrow() == self._reference.encode_bare(probes).to_arrow():
                return engine
            self.obstacle = f"the {self.plan.family} kernel differs from tokenizers on a test text"
        except UnsupportedError as error:
            self.obstacle = f"no kernel takes {error}"
        except Exception as error:  # The reference gives the same ids, so a numba that does not work costs only time.
            self.obstacle = f"the {self.plan.family} kernel did not load ({cause_of(error)})"
        return None
