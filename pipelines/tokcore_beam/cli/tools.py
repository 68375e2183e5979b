"""The small commands: `tokcore verify`, `tokcore vocab` and `tokcore elmo`."""

import contextlib
import sys
from typing import TYPE_CHECKING

import msgspec

from tokcore.core.errors import UsageError, plural
from tokcore.tools.options import ElmoRequest, VerifyRequest, VocabRequest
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
from tokcore_beam.jobs.call import Call

if TYPE_CHECKING:
    from tokcore.tools.vocab import Summary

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

    request: VocabRequest = call.options
    ending, files, summary = perform(VocabJob(request), call, "Counting")
    if call.display.json and summary:
        about = {"status": "written", "output": request.path, "files": files, "seconds": ending.seconds}
        print_json(about | msgspec.structs.asdict(summary))
    elif call.display.json:
        print_json({"status": "submitted", "output": request.path, "job": ending.job})
    elif summary and not call.display.quiet:
        _print_vocabulary(request, summary, files, ending.seconds)
    elif not call.display.quiet:
        print_rows(f"Submitted {ending.job}. It will write {request.path} by itself.")


def _print_vocabulary(request: VocabRequest, summary: "Summary", files: int, seconds: float) -> None:
    rows: list[Row] = [("read", f"{plural(summary.read, 'record')} in {plural(files, 'file')}")]
    if summary.rejected:
        rows.append(("rejected", tally(summary.rejected)))
    rows += [
        ("words", f"{summary.words:,}, of which {summary.distinct:,} distinct"),
        ("covered", f"{summary.covered / summary.words:.2%} of the words; the rest are unknown"),
        ("ids", f"{summary.vocab_size:,}, with 0 for padding and {request.oov_buckets:,} for unknown words"),
        ("time", duration(seconds)),
    ]
    print_rows(f"Wrote {short(request.path)}: {plural(summary.kept, 'word')}", rows)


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
ELMO = Command(ElmoRequest, _elmo)
