"""tokcore verify"""

import contextlib
import sys

from tokcore.core.errors import plural, printable
from tokcore.tools.options import VerifyRequest
from tokcore_beam.cli.flags import Command
from tokcore_beam.cli.terminal import contents, print_json, print_warnings, short
from tokcore_beam.jobs.call import Call

_MOST_FAULTS_SHOWN = 20


def main(call: Call) -> int:
    from tokcore.tools.verify import carry_out

    with contextlib.redirect_stdout(sys.stderr):  # A step's prints must not get into the result.
        result, folder, manifest = carry_out(call.options)
    print_warnings(result.warnings)
    if call.display.json:
        print_json(result)
    elif result and not call.display.quiet:
        again = f"; {plural(result.sampled, 'record')} tokenized again gave the same ids" if result.sampled else ""
        print(printable(f"{short(folder.root)} is whole: {contents(manifest)}{again}"))
    if result:
        return 0
    cure = "Delete the files named above and run the job again, which rebuilds them."
    if result.sampled:
        cure = "Run the job again. If a source changed but kept its size and time, touch it first."
    summary = f"{short(folder.root)} has {plural(len(result.faults), 'fault')}. {cure}"
    print_warnings([*result.faults[:_MOST_FAULTS_SHOWN], summary])
    return 1


COMMAND = Command(VerifyRequest, main, positional="dataset", runs_a_pipeline=False)
