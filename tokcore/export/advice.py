"""What an export's summary says of how to use it. Each line can be pasted alone."""

import shlex

from tokcore.core.errors import short
from tokcore.core.summary import Paragraph, Row
from tokcore.dataset.manifest import Manifest
from tokcore.export.sources import SourceDataset
from tokcore.shards import shard_format
from tokcore.shards.folder import Folder
from tokcore.shards.format import Written

_UNCUT = ", max_length=None"  # By default TRL cuts or leaves out what is over 1,024 tokens.


def advice_for(folder: Folder, manifest: Manifest) -> Paragraph:
    output, export = short(folder.root), manifest.export or {}
    advice = _trainer_rows(folder, manifest) if manifest.tokenizer else _text_rows(output)
    advice += _trl_rows(output, manifest)
    if any("(model" in text for _, text in advice):
        advice.append(("", "`model` is your transformers model"))
    if "mix" in export and export["options"]["shuffle"] is None and export["sources"][1:]:
        advice.append(("note", "the sources follow one another: give --shuffle SEED, or shuffle when you read"))
    return Paragraph("To train on it:" if manifest.tokenizer else "To use it:", advice)


def _text_rows(output: str) -> list[Row]:
    return [
        ("tokenize", f"tokcore run --input {shlex.quote(output)} --tokenizer NAME --output DIR"),
        ("Python", f"import tokcore; data = tokcore.open_dataset({output!r})"),
    ]


def _trainer_rows(folder: Folder, manifest: Manifest) -> list[Row]:
    format, source, counts = shard_format(manifest.format), SourceDataset.of(folder, manifest), manifest.counts
    schema, tokenizer = source.schema, manifest.own_tokenizer
    has_labels = schema.has_labels or bool(schema.label and schema.label.type != "string" and not schema.parts)
    is_causal = manifest.width == 1 and not (schema.label or schema.further or source.has_pairs or source.kind)
    is_bare = is_causal and not (has_labels or counts.padding or manifest.packed_to)
    smallest = {name: min(shard.tokens for shard in shards) for name, shards in manifest.splits.items() if shards}
    written = Written(
        root=folder.root,
        shown_root=short(folder.root),
        splits=list(smallest),
        smallest_shards=smallest,
        vocab_size=tokenizer.vocab_size,
        dtype=manifest.dtype,
        eos_id=next((each for each in (source.end_id, tokenizer.eos_id) if isinstance(each, int)), None),
        pad_id=tokenizer.pad_id if isinstance(tokenizer.pad_id, int) else None,
        is_stream_of_documents=is_bare and source.end_id is not None,
        packed_to=manifest.packed_to,
        has_labels=has_labels,
        is_causal=is_causal,
        index_path=format.index_among(manifest.other_files),
    )
    return [*format.advice(written)]


def _trl_rows(output: str, manifest: Manifest) -> list[Row]:
    """For pairs, labelled completions and prompts."""
    parts = manifest.schema.parts if manifest.schema else ()
    rows = f"tokcore.open_dataset({output!r}).to_hf()"

    def line(name: str, trainer: str = "", dataset: str = rows, more: str = "") -> Row:
        arguments = f"args=trl.{name}Config('runs', bf16=False{more}), train_dataset={dataset}"
        return name, f"import tokcore, trl; {trainer or f'trl.{name}Trainer'}(model, {arguments}).train()"

    if not parts or not manifest.splits["train"]:
        return []
    if "chosen" in parts and manifest.tokenizer:
        as_it_is = "type('Prepared', (trl.DPOTrainer,), {'_prepare_dataset': lambda self, rows, *_: rows})"
        # RewardTrainer would take the sides as they are, and never see a prompt.
        joined = rows + ".map(lambda r: {side: r['prompt_ids'] + r[side] for side in ('chosen_ids', 'rejected_ids')})"
        return [line("DPO", as_it_is, more=_UNCUT), line("Reward", dataset=joined, more=_UNCUT)]
    if manifest.tokenizer:
        return [("note", "TRL's trainer tokenizes these itself: for it, make the dataset with --tokenizer none")]
    if "chosen" in parts:
        return [line("DPO", more=_UNCUT), line("Reward", more=_UNCUT)]
    return [line("KTO", more=_UNCUT) if "completion" in parts else line("GRPO", dataset=f"{rows}, reward_funcs=reward")]
