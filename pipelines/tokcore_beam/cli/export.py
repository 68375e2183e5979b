"""`tokcore export`, its summary, and its advice on how to point a trainer at the result."""

import shlex
from typing import TYPE_CHECKING

from tokcore.core.errors import plural
from tokcore.export.options import ExportRequest
from tokcore.shards import shard_format
from tokcore_beam.cli.flags import Command
from tokcore_beam.cli.terminal import (
    Row,
    contents,
    duration,
    ledger_rows,
    perform,
    print_json,
    print_rows,
    print_warnings,
    short,
    summary_length_rows,
)
from tokcore_beam.cli.versions import version_rows
from tokcore_beam.jobs.call import Call, ExportResult

if TYPE_CHECKING:
    from tokcore.dataset.manifest import Manifest
    from tokcore.shards.folder import Folder
    from tokcore_beam.jobs.export import ExportJob

_UNCUT = ", max_length=None"  # By default TRL cuts or leaves out what is over 1,024 tokens.


def main(call: Call) -> None:
    from tokcore_beam.jobs.export import ExportJob

    job = ExportJob(call.options)
    result = perform(job, call, "Exporting")
    print_warnings(result.warnings)
    if call.display.json:
        print_json(result)
    elif not call.display.quiet or job.dry_run:
        _print_summary(job, result)


def _print_summary(job: "ExportJob", result: ExportResult) -> None:
    folder, manifest, output = job.folder, job.manifest, short(job.folder.root)
    if manifest:
        title = f"{output} is up to date" if result.up_to_date else f"Wrote {output}"
        if job.appended_to and not result.up_to_date:
            title = f"Appended to {output}"
        lengths = [] if manifest.packed_to else summary_length_rows(folder, manifest)
        rows = [
            *([] if result.up_to_date else _appended_rows(job.appended_to, manifest)),
            *ledger_rows(folder, manifest),
            *_fitting_rows(job, manifest),
            *lengths,
            *version_rows(result),
            ("time", duration(result.seconds)),
        ]
        if result.reused_stages:
            rows.append(("resumed", f"after {plural(len(result.reused_stages), 'stage')} of an earlier attempt"))
        print_rows(f"{title}: {contents(manifest)}", rows)
        advice = _trainer_rows(folder, manifest) if manifest.tokenizer else _text_rows(output)
        advice += _trl_rows(output, manifest)
        if any("(model" in text for _, text in advice):
            advice.append(("", "`model` is your transformers model"))
        options = job.request.exporting
        if options.mixes and options.shuffle is None and len(job.sources) > 1:
            advice.append(("note", "the sources follow one another: give --shuffle SEED, or shuffle when you read"))
        print_rows("To train on it:" if manifest.tokenizer else "To use it:", advice)
        return
    rows = [("source", f"{short(each.folder.root)}: {contents(each.manifest)}") for each in job.sources]
    if result.job:
        print_rows(f"Submitted {result.job}. It will publish {output} by itself.", rows)
    else:
        verdict = "is up to date" if result.up_to_date else f"would be made from {plural(len(rows), 'dataset')}"
        if job.appended_to:
            verdict = "would get the new documents of its sources"
        if job.need:
            rows.append(("disk", str(job.need)))
        print_rows(f"{output} {verdict}. Nothing was written.", rows)


def _appended_rows(before: "Manifest | None", now: "Manifest") -> list[Row]:
    """The rows after it are of the whole export."""
    if before is None:
        return []
    read, written = now.counts.read - before.counts.read, now.counts.written - before.counts.written
    shards = plural(len(now.shards) - len(before.shards), "new shard")
    return [("appended", f"{written:,} of {plural(read, 'new document')}, in {shards}")]


def _fitting_rows(job: "ExportJob", manifest: "Manifest") -> list[Row]:
    rows: list[Row] = []
    if cut := manifest.counts.truncated:
        rows.append(("truncated", f"{plural(cut, 'conversation')}, after the last answer that fits in a row"))
    if added := [each.eos for each in job.shape.fittings if each.eos is not None]:
        rows.append(("EOS", f"id {added[0]} was added to the documents that had no end marker"))
    return rows


def _text_rows(output: str) -> list[Row]:
    return [
        ("tokenize", f"tokcore run --input {shlex.quote(output)} --tokenizer NAME --output DIR"),
        ("Python", f"import tokcore; data = tokcore.open_dataset({output!r})"),
    ]


def _trainer_rows(folder: "Folder", manifest: "Manifest") -> list[Row]:
    from tokcore.export.sources import SourceDataset
    from tokcore.shards.format import Written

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


def _trl_rows(output: str, manifest: "Manifest") -> list[Row]:
    """For pairs, labelled completions and prompts. Each line can be pasted alone."""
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


COMMAND = Command(ExportRequest, main, positional="datasets")
