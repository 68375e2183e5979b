"""Replaces e-mail addresses and public IP addresses."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.blocks import Block
from tokcore.core.columns import PAIR, TARGET_TEXT
from tokcore.core.counts import Counts
from tokcore.core.errors import UsageError
from tokcore.core.options import Options, option
from tokcore.steps.addresses import mask_emails, mask_ips
from tokcore.steps.step import Apply, BuiltInStep


class Masks(Options, frozen=True, kw_only=True):
    emails: Annotated[bool, option("replace e-mail addresses")] = True
    ips: Annotated[bool, option("replace public IP addresses")] = True
    email_mask: Annotated[str, option("what takes the place of an e-mail address", "TEXT")] = "email@example.com"
    ip_mask: Annotated[str, option("what takes the place of an IP address", "TEXT")] = "192.0.2.1"

    def __post_init__(self) -> None:
        if not self.emails and not self.ips:
            raise UsageError("With emails=false and ips=false there is nothing to mask. Leave the step out.")


class MaskPii(BuiltInStep[Masks]):
    name = "mask_pii"
    options_type = Masks
    version = "2"

    def set_up(self, files: Mapping[str, str]) -> Apply:
        return self._mask

    def _mask(self, block: Block) -> Block:
        block = block.with_texts(self._masked(block.texts))
        for column in (PAIR, TARGET_TEXT):  # These become tokens too.
            if column in block.records.schema.names:
                block = _with_column(block, column, self._masked(block.records[column]))
        return block

    def _masked(self, texts: pa.Array) -> pa.Array:
        if self.options.emails:
            texts = mask_emails(texts, self.options.email_mask)
        if self.options.ips:
            texts = mask_ips(texts, self.options.ip_mask)
        return texts


def _with_column(block: Block, column: str, texts: pa.Array) -> Block:
    """As `with_texts`, for another column. A record counts once, however many of its texts change."""
    differs = pc.not_equal(texts, block.records[column]).to_numpy(zero_copy_only=False)
    trail, changed = block.trail.with_changes(block.step, differs)
    records = block.records.set_column(block.records.schema.get_field_index(column), column, texts)
    return replace(block, records=records, trail=trail, counts=block.counts + Counts(changed={block.step: changed}))
