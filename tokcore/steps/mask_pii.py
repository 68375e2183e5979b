"""Replaces e-mail addresses and public IP addresses."""

from collections.abc import Mapping
from typing import Annotated

from tokcore.core.blocks import Block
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
    hides, reach = "text", "all"

    def set_up(self, files: Mapping[str, str]) -> Apply:
        return self._mask

    def _mask(self, block: Block) -> Block:
        texts = block.texts
        if self.options.emails:
            texts = mask_emails(texts, self.options.email_mask)
        if self.options.ips:
            texts = mask_ips(texts, self.options.ip_mask)
        return block.with_texts(texts)
