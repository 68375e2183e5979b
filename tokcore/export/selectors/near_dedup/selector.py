"""Puts the stages of --near-dedup in order."""

from collections.abc import Sequence

from tokcore.core.columns import IDS, LENGTH, TARGET, TRAINED, TYPE_IDS
from tokcore.core.ragged import Ragged
from tokcore.export.options import ExportOptions
from tokcore.export.selectors.near_dedup.candidates import REASON, gather_pairs, link_bucket, sign_piece
from tokcore.export.selectors.near_dedup.comparing import compare_pairs, send_shingles
from tokcore.export.selectors.near_dedup.deciding import (
    all_but_near_duplicates,
    kept_twins,
    settle_chains,
    settle_piece,
    tell_fates,
)
from tokcore.export.selectors.near_dedup.shingles import Shingler, have_turns
from tokcore.export.selectors.selector import Selector
from tokcore.export.sources import Shape, SourceDataset
from tokcore.export.stage import Stage
from tokcore.export.words.lexicon import Lexicon, engine_of


def _prepare(sources: Sequence[SourceDataset], options: ExportOptions, shape: Shape) -> Shingler:
    lexicon = Lexicon.of(engine_of(sources, "--near-dedup"))
    has_masks = any(each.has(TRAINED) for each in sources)
    return Shingler(lexicon, shape, has_masks, any(_has_bare_turns(each, lexicon) for each in sources))


def _has_bare_turns(source: SourceDataset, lexicon: Lexicon) -> bool:
    """Conversations that were rendered beforehand and read as text, or of which every token is trained."""
    if source.has(TYPE_IDS) or source.has(TARGET):
        return False
    if source.has(TRAINED) and source.manifest.options.get("train_on") != "all":
        return False
    return bool(have_turns(Ragged.from_arrow(source.sample[IDS]).head(source.sample[LENGTH].to_numpy()), lexicon).any())


SELECTOR = Selector(
    REASON,
    lambda options: options.near_dedup,
    all_but_near_duplicates,
    stages=[
        Stage("Sign", sign_piece, reads_tokens=True),
        Stage("LinkBands", link_bucket),
        Stage("GatherPairs", gather_pairs),
        Stage("SendShingles", send_shingles),
        Stage("ComparePairs", compare_pairs),
        Stage("TellFates", tell_fates),
        Stage("Settle", settle_piece, settle_chains),
    ],
    evidence=kept_twins,
    prepare=_prepare,
    sees_survivors=True,
)
