"""Starting, awaiting and ending the processes of a test."""

import contextlib
import os
import signal
import subprocess
import time

PATIENCE_SECONDS = 180


def until(condition, what):
    """The first true value of `condition`."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.1)
    return value


@contextlib.contextmanager
def started(command, **how):
    """In a process group of its own, so that its children end with it."""
    how = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **how}
    # A shell's background job ignores Ctrl-C, and would pass that on.
    how |= {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(list(map(str, command)), **how) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process, code=0):
    out, err = process.communicate(timeout=PATIENCE_SECONDS)
    assert process.returncode == code, err
    return out, err
