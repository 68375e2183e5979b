"""A real Flink: a JobManager, two TaskManagers, and Python workers in processes of their own."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import requests

from tests.clusters.processes import started, until
from tests.support import ROOT, write

JAR = Path(os.environ.get("BEAM_FLINK_JAR", ROOT / "build/flink/beam-flink.jar"))
BOOT = ROOT / "tests/clusters/boot.py"
IS_FLINK_2 = metadata.version("apache-flink-libraries").startswith("2.")
_OPENED = [
    "lang",
    "lang.reflect",
    "io",
    "net",
    "nio",
    "text",
    "time",
    "util",
    "util.concurrent",
    "util.concurrent.atomic",
]


class Cluster:
    def __init__(self, folder, stack):
        self.folder, self.gate, self._stack, self._count = folder, folder / "gate", stack, 0
        self._java("entrypoint.StandaloneSessionClusterEntrypoint")
        self.task_managers, self._threads = [], None
        command = shlex.join([sys.executable, str(BOOT)])
        boot = write(folder / "boot", f'#!/bin/sh\nexec {command} "$@" 2>>workers.log\n')
        boot.chmod(0o755)
        pool = [sys.executable, "-m", "apache_beam.runners.worker.worker_pool_main", "--service_port"]
        self._start("pool", [*pool, 50000])
        # TaskManagers cannot share a pool, as they give their workers the same names. With these, each starts its own.
        config = json.dumps({"command": str(boot)})
        self.own_workers = ["--environment_type", "PROCESS", "--environment_config", config]

    def threaded_pool(self):
        """The flags of a job that runs in it. It is started, unless it is alive."""
        if not self._threads or self._threads.poll() is not None:
            self._threads = self._start("threads", [sys.executable, BOOT, "--threads-on-port", 50001])
        return ["--environment_type", "EXTERNAL", "--environment_config", "localhost:50001"]

    def _start(self, name, command):
        self._count += 1
        log = self._stack.enter_context((self.folder / f"{self._count}-{name}.log").open("w"))
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        # No worker may find a tokenizer in the hub's cache.
        own = {"PATH": path, "GATE": str(self.gate), "HF_HOME": str(self.folder), "HF_HUB_CACHE": str(self.folder)}
        how = {"stdout": log, "stderr": subprocess.STDOUT, "cwd": self.folder, "env": os.environ | own}
        return self._stack.enter_context(started(command, **how))

    def _java(self, main):
        lib = metadata.distribution("apache-flink-libraries").locate_file("pyflink/lib")
        jars = [*lib.glob("flink-dist-*.jar"), *lib.glob("log4j-*.jar")]
        java = ["java", "-Xmx768m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", f"-Djava.io.tmpdir={self.folder}"]
        java += [
            "-Dorg.apache.logging.log4j.level=INFO",
            *(f"--add-opens=java.base/java.{x}=ALL-UNNAMED" for x in _OPENED),
        ]
        java += ["-cp", os.pathsep.join(map(str, jars)), f"org.apache.flink.runtime.{main}"]
        settings = ["--configDir", ROOT / "configs/flink", "-D", "metrics.fetcher.update-interval=500"]
        settings += ["-D", "jobmanager.scheduler=adaptive"] if IS_FLINK_2 else []
        return self._start(main.rpartition(".")[2], [*java, *settings])

    def get(self, path):
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"http://localhost:8081/v1/{path}", timeout=60).json()
        return {}

    def resize(self, count):
        """Starts or kills TaskManagers, and waits until Flink has noticed."""
        while len(self.task_managers) < count:
            self.task_managers.append(self._java("taskexecutor.TaskManagerRunner"))
        while len(self.task_managers) > count:
            os.killpg(self.task_managers.pop().pid, signal.SIGKILL)
        until(lambda: self.get("overview").get("taskmanagers") == count, f"TaskManagers; logs are in {self.folder}")

    def newest_job(self):
        return max(self.get("jobs/overview")["jobs"], key=lambda job: job["start-time"])

    def failures(self):
        return self.get(f"jobs/{self.newest_job()['jid']}/exceptions")["exceptionHistory"]["entries"]

    def waiting_workers(self):
        """Their process ids."""
        assert all(job["state"] != "FAILED" for job in self.get("jobs/overview")["jobs"]), self.failures()
        return [int(path.suffix[1:]) for path in self.folder.glob("gate.*")]

    def open_gate(self):
        for path in self.folder.glob("gate*"):
            path.unlink()
