"""tokcore vocab"""

from typing import TYPE_CHECKING

import msgspec

from tokcore.core.errors import plural
from tokcore.tools.options import VocabRequest
from tokcore_beam.cli.flags import Command
from tokcore_beam.cli.terminal import duration, perform, print_json, print_rows, short
from tokcore_beam.jobs.call import Call

if TYPE_CHECKING:
    from tokcore.tools.vocab import Summary


def main(call: Call) -> None:
    from tokcore_beam.jobs.vocab import VocabJob

    request: VocabRequest = call.options
    ending, files, summary = perform(VocabJob(request), call, "Counting")
    if call.display.json and summary:
        about = {"status": "written", "output": request.path, "files": files, "seconds": ending.seconds}
        print_json(about | msgspec.structs.asdict(summary))
    elif call.display.json:
        print_json({"status": "submitted", "output": request.path, "job": ending.job})
    elif summary and not call.display.quiet:
        _print_summary(request, summary, files, ending.seconds)
    elif not call.display.quiet:
        print_rows(f"Submitted {ending.job}. It will write {request.path} by itself.", [])


def _print_summary(request: VocabRequest, summary: "Summary", files: int, seconds: float) -> None:
    rows = [("read", f"{plural(summary.read, 'record')} in {plural(files, 'file')}")]
    if summary.rejected:
        rows.append(("rejected", ", ".join(f"{reason} {count:,}" for reason, count in summary.rejected.items())))
    rows += [
        ("words", f"{summary.words:,}, of which {summary.distinct:,} distinct"),
        ("covered", f"{summary.covered / summary.words:.2%} of the words; the rest are unknown"),
        ("ids", f"{summary.vocab_size:,}, with 0 for padding and {request.oov_buckets:,} for unknown words"),
        ("time", duration(seconds)),
    ]
    print_rows(f"Wrote {short(request.path)}: {plural(summary.kept, 'word')}", rows)


COMMAND = Command(VocabRequest, main)
