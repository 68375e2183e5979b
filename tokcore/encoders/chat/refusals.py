"""Why a conversation is not used."""

from typing import Any

from tokcore.core.errors import cited, printable, with_citations

MALFORMED, TEMPLATE_REFUSED, NOT_LOCATED = "malformed_conversation", "template_refused", "turns_not_located"
PART_LOST, NO_END_TOKEN = "part_not_rendered", "no_end_token"


class Refused(Exception):
    """One conversation cannot be used. `reason` is for the ledger, and `detail` gives the cause and the cure."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail

    def __str__(self) -> str:
        return with_citations(self.detail)


def malformed(detail: str) -> Refused:
    return Refused(MALFORMED, detail)


def not_located(cause: str, cure: str = "") -> Refused:
    cure = cure or "Mark the answers with {% generation %} tags in a --chat-template, or use --train-on all"
    return Refused(NOT_LOCATED, f"{cause}, so tokcore cannot tell what to train. {cure}.")


def quoted(value: Any) -> str:
    return cited(f"'{printable(str(value)[:40])}'")
