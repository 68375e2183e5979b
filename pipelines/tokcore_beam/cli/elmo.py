"""tokcore elmo"""

from tokcore.core.errors import UsageError, plural
from tokcore.tools.options import ElmoRequest
from tokcore_beam.cli.flags import Command
from tokcore_beam.cli.terminal import duration, perform, print_json, print_rows, short
from tokcore_beam.jobs.call import Call


def main(call: Call) -> None:
    from tokcore_beam.jobs.elmo import ElmoJob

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
        rows = [
            ("read", f"{plural(written.read, 'line')} in {plural(options.file_num, 'shard')}"),
            ("written", f"{written.files:,}, each int32 of shape [{script.word_len}, 50]"),
            ("dropped", f"{dropped:,} with more than {plural(script.word_len, 'word')}"),
            *[("removed", f"{plural(written.removed, 'file')} of an earlier run")] * bool(written.removed),
            ("time", duration(seconds)),
        ]
        print_rows(
            f"Wrote {short(script.save_path)}, and {plural(written.files, 'file')} in {short(script.bin_path)}", rows
        )


COMMAND = Command(ElmoRequest, main)
