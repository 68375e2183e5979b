"""How to point a trainer at an export."""

from typing import TYPE_CHECKING

from tokcore.core.columns import LABEL
from tokcore.shards import shard_format
from tokcore_beam.cli.printing import Row, short

if TYPE_CHECKING:
    from tokcore.dataset.manifest import Manifest
    from tokcore.shards.folder import Folder


def trainer_rows(folder: "Folder", manifest: "Manifest") -> list[Row]:
    from tokcore.export.sources import SourceDataset
    from tokcore.shards.format import Written

    format, options, counts = shard_format(manifest.format), manifest.options, manifest.counts
    has_classes = options.get("label_field") and (options.get("field_types") or {}).get(LABEL) != "string"
    has_labels = bool(has_classes) or counts.trained is not None
    is_causal = manifest.width == 1 and not any(map(options.get, ("label_field", "target_field", "pair_field")))
    is_bare = is_causal and not (has_labels or counts.padding or manifest.packed_to)
    smallest = {name: min(shard.tokens for shard in shards) for name, shards in manifest.splits.items() if shards}
    written = Written(
        root=folder.root,
        shown_root=short(folder.root),
        splits=list(smallest),
        smallest_shards=smallest,
        vocab_size=manifest.tokenizer.vocab_size,
        is_stream_of_documents=is_bare and SourceDataset.of(folder, manifest).end_id is not None,
        is_packed=bool(manifest.packed_to),
        has_labels=has_labels,
        is_causal=is_causal,
    )
    if "://" in folder.root and format.is_stream:
        return [("note", "the trainer reads only local files, so copy the folder first")]
    rows = format.advice(written)
    if any("(model" in text for _, text in rows):
        rows.append(("", "`model` is your transformers model"))
    return rows
