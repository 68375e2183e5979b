"""Checks the sources' shards against their hashes. Damage that got into an export would verify as whole there."""

from tokcore.export.plan import ExportPlan
from tokcore.export.sources import unreadable
from tokcore.export.stage import Tick
from tokcore.shards.folder import Folder


def check_piece(plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    """A shard is checked by the piece that has its first record."""
    for span in plan.piece(split, number).spans:
        if span.start == 0:
            for file in span.shard.files:
                try:
                    fault = Folder(span.root).fault_of(file)
                except FileNotFoundError:  # It went while it was read.
                    fault = "it is missing"
                if fault:
                    raise unreadable(
                        span.root,
                        span.shard,
                        f"{span.root}/{file.path} is damaged: {fault}. Nothing was exported. "
                        "Delete that file and run the job that made it again, which rebuilds it.",
                    )
            tick(span.shard.tokens)
