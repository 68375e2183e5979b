"""What an export took from each source, and the warnings that follow from that."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from tokcore.core.counts import Counts
from tokcore.core.errors import plural
from tokcore.dataset.manifest import Manifest
from tokcore.export.plan import Piece

_SHARE_TOLERANCE = 0.01


class Taken(msgspec.Struct, frozen=True):
    documents: int = 0
    losses: Counts = Counts()  # The drops, but for those of sampling.
    available: int = 0  # Tokens of train that were left after the losses.
    tokens: int = 0  # Those of train that were written.

    def __add__(self, other: "Taken") -> "Taken":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Taken(*(mine + theirs for mine, theirs in pairs))


def taken_from(
    piece: Piece, tokens: np.ndarray, copies: np.ndarray, losses: Mapping[str, np.ndarray]
) -> dict[int, Taken]:
    """By source. Each array has an entry for each of the piece's documents."""
    available = tokens * ~np.any([np.zeros(len(tokens), bool), *losses.values()], axis=0)
    return {
        source: Taken(
            rows.stop - rows.start,
            Counts(dropped={reason: int(is_lost[rows].sum()) for reason, is_lost in losses.items()}),
            int(available[rows].sum()),
            int((tokens[rows] * copies[rows]).sum()),
        )
        for source, rows, _ in piece.by_dataset()
    }


def source_figures(taken: Sequence[Taken]) -> list[dict[str, Any]]:
    """For the manifest."""
    total = sum(each.tokens for each in taken)
    return [
        {
            "documents": each.documents,
            "dropped": each.losses.dropped,
            "tokens": each.tokens,
            "share": round(each.tokens / max(total, 1), 6),
            "epochs": round(each.tokens / max(each.available, 1), 6),
        }
        for each in taken
    ]


def figured_sources(manifest: Manifest) -> list[dict[str, Any]]:
    """None of an export by the first release."""
    return [each for each in (manifest.export or {}).get("sources", []) if "epochs" in each]


def source_summaries(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """Each source's path, and what it gave. Of a single one that is not sampled, the ledger says all."""
    sources = figured_sources(manifest)
    for each in sources if len(sources) > 1 or "wanted_shares" in (manifest.export or {}) else ():
        lost = Counts(dropped=each["dropped"]).losses()
        taken = f"{plural(each['tokens'], 'token')}, {each['share']:.1%} of train, {epochs_of(each)}"
        yield each["path"], taken + (f"; {lost}" if lost else "")


def epochs_of(source: Mapping[str, Any]) -> str:
    return "1 epoch" if source["epochs"] == 1 else f"{source['epochs']:.{3 if source['epochs'] < 0.1 else 2}f} epochs"


def export_warnings(manifest: Manifest, shown: Callable[[str], str] = str) -> Iterator[str]:
    export = manifest.export or {}
    for number, source in enumerate(figured_sources(manifest)):
        losses = Counts(dropped=source["dropped"])
        if 2 * losses.total_dropped > source["documents"]:
            yield (
                f"Warning: {shown(source['path'])} lost over half of its {source['documents']:,} documents: "
                f"{losses.losses()}. tokcore inspect --dropped shows them."
            )
        wanted = export["wanted_shares"][number] if "wanted_shares" in export else source["share"]
        if abs(source["share"] - wanted) > _SHARE_TOLERANCE or (wanted and not source["tokens"]):
            yield (
                f"Warning: {shown(source['path'])} has {source['share']:.1%} of the tokens, not {wanted:.1%}. A mix "
                "takes whole documents, and these are long for its size. Give more --tokens, or shorter documents."
            )
    if (found := export.get("decontamination") or {}).get("wordless"):
        yield (
            f"Warning: --decontaminate found no word to look for in {found['wordless']:,} of "
            f"{plural(found['items'], 'item')}. The first is {found['first_wordless']}."
        )


def decontamination_note(manifest: Manifest) -> str | None:
    found = (manifest.export or {}).get("decontamination")
    if not found:
        return None
    parts = {
        "short": "with a short question, found beside its answer or as a whole message",
        "wordless": "with no words",
        "partly_common": "with common phrases that did not count",
    }
    head = f"against {plural(found['items'], 'item')}, by runs of {plural(found['ngram'], 'word')}"
    return "; ".join([head, *(f"{found[key]:,} {name}" for key, name in parts.items() if found.get(key))])
