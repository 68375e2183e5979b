"""The small commands: `tokcore verify`, `vocab`, `train-tokenizer` and `elmo`."""

import contextlib
import shlex
import sys
from collections.abc import Sequence

import msgspec

from tokcore.core.errors import UsageError, plural
from tokcore.tools.options import ElmoRequest, TrainRequest, VerifyRequest, VocabRequest
from tokcore_beam.cli.flags import Command
from tokcore_beam.cli.terminal import (
    Row,
    contents,
    duration,
    perform,
    print_json,
    print_rows,
    print_warnings,
    short,
    tally,
)
from tokcore_beam.jobs.call import Call, VocabularyResult

_MOST_FAULTS_SHOWN = 20


def _verify(call: Call) -> int:
    from tokcore.dataset.history import recorded_history
    from tokcore.tools.verify import carry_out

    with contextlib.redirect_stdout(sys.stderr):  # A step's prints must not get into the result.
        result, folder, manifest, holds_excluded = carry_out(call.options)
    print_warnings(result.warnings)
    if call.display.json:
        print_json(result)
    elif result and not call.display.quiet:
        same = "tokenized again gave the same ids" if manifest.tokenizer else "made again gave the same text"
        again = f"; {plural(result.sampled, 'record')} {same}" if result.sampled else ""
        print_rows(f"{short(folder.root)} is whole: {contents(manifest)}{again}", [("version", str(folder.version))])
    if result:
        return 0
    cure = "Delete the files named above and run the job again, which rebuilds them."
    if result.sampled:
        cure = "Run the job again, and with --rebuild if it finds nothing to do."
    if (folder.version or 0) < recorded_history(folder).newest:
        cure = f"They are of version {folder.version}, which has been replaced, so no run repairs them."
    if holds_excluded:
        cure = "Do not train on it until it is mended."
    summary = f"{short(folder.root)} has {plural(len(result.faults), 'fault')}. {cure}"
    print_warnings([*result.faults[:_MOST_FAULTS_SHOWN], summary])
    return 1


def _vocab(call: Call) -> None:
    from tokcore_beam.jobs.tools import VocabJob

    result = perform(VocabJob(call.options), call, "Counting")
    if found := result.summary:
        rows: list[Row] = [
            ("covered", f"{found.covered / found.words:.2%} of the words; the rest are unknown"),
            ("ids", f"{found.vocab_size:,}, with 0 for padding and {call.options.oov_buckets:,} for unknown words"),
        ]
        _print_counted(call, result, plural(found.kept, "word"), rows)
    else:
        _print_counted(call, result)


def _train(call: Call) -> None:
    from tokcore_beam.jobs.tools import TrainJob

    result = perform(TrainJob(call.options), call, "Counting")
    if found := result.summary:
        rows: list[Row] = []
        if left := found.distinct - found.kept:
            share = f"{1 - found.covered / found.words:.2%} of all words"
            rows.append(("left out", f"{left:,} distinct, {share}: very long, or too rare to fit in --table-mib"))
        rows.append(("to use it", f"tokcore run --tokenizer {shlex.quote(short(result.output))} --eos ..."))
        _print_counted(call, result, f"a tokenizer with {found.vocab_size:,} ids", rows)
    else:
        _print_counted(call, result)


def _print_counted(call: Call, result: VocabularyResult, what: str = "", own_rows: Sequence[Row] = ()) -> None:
    found = result.summary
    if call.display.json:
        about = {key: value for key, value in vars(result).items() if key != "summary"}
        print_json(about | (msgspec.structs.asdict(found) if found else {}))
    elif found and not call.display.quiet:
        rows: list[Row] = [("read", f"{plural(found.read, 'record')} in {plural(result.files, 'file')}")]
        rows += [
            (name, tally(lost)) for name, lost in (("dropped", found.dropped), ("rejected", found.rejected)) if lost
        ]
        rows.append(("words", f"{found.words:,}, of which {found.distinct:,} distinct"))
        print_rows(f"Wrote {short(result.output)}: {what}", [*rows, *own_rows, ("time", duration(result.seconds))])
    elif not call.display.quiet:
        print_rows(f"Submitted {result.job}. It will write {result.output} by itself.")


def _elmo(call: Call) -> None:
    from tokcore_beam.jobs.tools import ElmoJob

    if call.running.no_wait:
        raise UsageError("tokcore elmo must see its job to the end. Leave out --no-wait.")
    options: ElmoRequest = call.options
    script, written, seconds = perform(ElmoJob(options), call, "Encoding")
    dropped = written.read - written.files
    if call.display.json:
        counts = {"read": written.read, "written": written.files, "dropped": {"too_many_words": dropped}}
        paths = {"save_path": script.save_path, "bin_path": script.bin_path}
        print_json({"status": "written", **paths, "counts": counts, "removed": written.removed, "seconds": seconds})
    elif not call.display.quiet:
        rows: list[Row] = [
            ("read", f"{plural(written.read, 'line')} in {plural(options.file_num, 'shard')}"),
            ("written", f"{written.files:,}, each int32 of shape [{script.word_len}, 50]"),
            ("dropped", f"{dropped:,} with more than {plural(script.word_len, 'word')}"),
        ]
        if written.removed:
            rows.append(("removed", f"{plural(written.removed, 'file')} of an earlier run"))
        rows.append(("time", duration(seconds)))
        print_rows(
            f"Wrote {short(script.save_path)}, and {plural(written.files, 'file')} in {short(script.bin_path)}", rows
        )


VERIFY = Command(VerifyRequest, _verify, positional="dataset", runs_a_pipeline=False)
VOCAB = Command(VocabRequest, _vocab)
TRAIN = Command(TrainRequest, _train)
ELMO = Command(ElmoRequest, _elmo)
