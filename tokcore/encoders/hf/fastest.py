"""Chooses the fastest engine. How much text there is may decide only because all these engines give equal ids."""

import threading
from functools import cached_property
from typing import Any

import pyarrow as pa

from tokcore.core.engine_use import job_bytes, record_use
from tokcore.core.ragged import Ragged, slices_of
from tokcore.encoders.hf.accelerator import Accelerator, accelerate, takes_slow_path
from tokcore.encoders.hf.joining import Joiner, joiner_for
from tokcore.encoders.hf.reference import REFERENCE, Reference
from tokcore.encoders.kernels.loading import KernelLoader
from tokcore.encoders.kernels.plan import BYTE_LEVEL
from tokcore.encoders.threads import engine_threads

# Bytes in a batch.
_WORTH_ACCELERATING = 1 << 15  # Loading fastokens takes longer than encoding a few lines.
_WORTH_A_CALL = 1 << 12  # So does a pass through all of a kernel's stages.
_BYTES_A_THREAD = 1 << 18  # For a library, which takes many times a text's size while it works.
_WORTH_JOINING = 400  # In a text, at most.
_TOO_LONG = 16 << 20  # In a text. A library needs more memory for it than loading a kernel takes.
# Bytes in a job. With GPT-2's pattern the kernel is slower to start than fastokens, and has caught up by here.
BEYOND_FASTOKENS = 256 << 20
_TOO_LITTLE = "there was too little text to repay a faster engine"


class Fastest:
    def __init__(
        self, definition: dict[str, Any], parse_special_tokens: bool, reference: Reference, vocab_size: int
    ) -> None:
        """`definition` is the one that `reference` was loaded from."""
        self._definition, self._parse = definition, parse_special_tokens
        self._reference, self._vocab_size = reference, vocab_size
        self.kernels = KernelLoader(definition, parse_special_tokens, reference)
        self._loading = threading.Lock()
        self._seen = 0

    @cached_property
    def engine(self) -> Accelerator | Reference:
        """The fastest of the libraries."""
        return accelerate(self._definition, self._parse, self._reference) or self._reference

    @cached_property
    def joiner(self) -> Joiner | None:
        return joiner_for(self._definition, self._parse, self._vocab_size)

    def encode_bare(self, texts: pa.Array) -> Ragged:
        records = Ragged.from_bytes(texts)
        size = len(records.values)
        with self._loading:
            self._seen += size
            is_too_long = size > _TOO_LONG and records.lengths.max() > _TOO_LONG and self.kernels.plan
            kernel = self.kernels.engine if is_too_long or (size >= _WORTH_A_CALL and self._wants_kernel()) else None
        if kernel:
            return kernel.encode_bare(texts)
        return Ragged.stacked([*map(self._with_a_library, slices_of(texts, _BYTES_A_THREAD * engine_threads()))])

    def _wants_kernel(self) -> bool:
        """A large job starts on its kernel. Other callers change over once they have brought enough text."""
        if not self.kernels.repays(max(self._seen, job_bytes())):
            return False
        plan = self.kernels.plan
        if plan and plan.family == BYTE_LEVEL and not plan.most_digits and job_bytes() >= BEYOND_FASTOKENS:
            return True
        return takes_slow_path(self._definition) or self.engine is self._reference

    def _with_a_library(self, texts: pa.Array) -> Ragged:
        size = len(Ragged.from_bytes(texts).values)
        if size < _WORTH_ACCELERATING and "engine" not in vars(self):
            record_use(REFERENCE, size, self.kernels.obstacle or _TOO_LITTLE)
            return self._reference.encode_bare(texts.to_pylist())
        with self._loading:
            engine = self.engine
            joiner = self.joiner if _WORTH_ACCELERATING <= size < _WORTH_JOINING * len(texts) else None
        is_fast = engine is not self._reference and not takes_slow_path(self._definition)
        name = REFERENCE if engine is self._reference else "fastokens"
        record_use(name, size, None if is_fast else self.kernels.obstacle or _TOO_LITTLE)
        return (joiner and joiner.encode_bare(texts)) or engine.encode_bare(texts.to_pylist())
