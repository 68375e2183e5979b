"""What tokcore asks of Dataflow and Flink, and what it refuses to ask. tests/clusters submits whole jobs."""

import json
import os
import re
import shutil
import subprocess
from types import SimpleNamespace

import fsspec
import pytest

from tests.stores import serving_answers
from tests.support import ROOT
from tokcore.core.errors import TokcoreError, UsageError
from tokcore_beam.runners import flink
from tokcore_beam.runners.dataflow import Dataflow
from tokcore_beam.runners.service import OutOfReach
from tokcore_beam.work import Size, Work

WORK = Work(Size(1000, 100), [])


@pytest.fixture
def dataflow(monkeypatch):
    """As under a Beam that has dropped apitools."""
    monkeypatch.setattr("tokcore_beam.runners.dataflow.find_spec", lambda name: name != "apitools")
    needed = ["--project=p", "--region=r", "--temp_location=gs://b/temp"]
    return lambda *flags: Dataflow("DataflowRunner", [*needed, *flags], None)


def test_dataflow_refuses_a_store_that_needs_this_machines_settings(dataflow, monkeypatch):
    dataflow().check(["gs://b/in"])
    with pytest.raises(UsageError, match=r"s3://b/in: .* AWS credentials"):
        dataflow().check(["s3://b/in", "gs://b/out"])
    monkeypatch.setitem(fsspec.config.conf, "gs", {"requester_pays": True})
    with pytest.raises(UsageError, match="requester_pays"):
        dataflow().check(["gs://b/in"])
    dataflow("--sdk_container_image=mine").check(["s3://b/in", "gs://b/out"])


@pytest.mark.parametrize("lock", [{"token": "hf_dummy"}, {"gated": "auto"}])
def test_dataflow_refuses_a_repository_that_needs_the_token(dataflow, hub, monkeypatch, lock):
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    hub.push({"a.txt": "x"})
    dataflow().check(["hf://datasets/owner/name"])
    vars(hub).update(lock)
    with pytest.raises(UsageError, match="private or gated"):
        dataflow().check(["hf://datasets/owner/name"])


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        ([], 52),
        (["--machine_type=n2-standard-64"], 178),
        (["--machine_type=custom-8-32768"], 66),
        (["--disk_size_gb=30"], 30),
    ],
)
def test_dataflows_disk_grows_with_the_machine(dataflow, flags, size):
    assert [each for each in dataflow(*flags).arguments(WORK, "j") if "disk" in each] == [f"--disk_size_gb={size}"]


@pytest.fixture
def master(monkeypatch):
    """Answers with what `pages` holds, in the shapes of Flink's REST API."""
    with serving_answers("s3", monkeypatch) as server:
        pages = {}
        server.answer = lambda method, target, headers, body: (200, {}, json.dumps(pages[target]).encode())
        yield pages, flink.Flink("FlinkRunner", [f"--flink_master={server.endpoint}"], None)


@pytest.mark.parametrize(("slots", "managers", "processes"), [(16, 2, 8), (3, 2, 2), (0, 0, 0)])
def test_each_flink_slot_gets_a_python_process(master, slots, managers, processes):
    pages, service = master
    pages["/v1/overview"] = {"slots-total": slots, "taskmanagers": managers}
    assert f"--sdk_worker_parallelism={processes}" in service.arguments(WORK, "j")


@pytest.mark.parametrize(("version", "given"), [("1.20.5", True), ("2.0.2", False)])
def test_only_flink_1_has_a_mode_for_batches(master, version, given):
    pages, service = master
    pages["/v1/overview"] = {"slots-total": 2, "taskmanagers": 1, "flink-version": version}
    assert ("--execution_mode_for_batch=BATCH_FORCED" in service.arguments(WORK, "j")) == given


def test_a_flink_job_that_lacks_slots_gets_the_cure(master, monkeypatch):
    pages, service = master
    monkeypatch.setattr(flink, "job_name_of", lambda pipeline: "ours")
    pages["/v1/jobs/overview"] = {"jobs": [{"name": "ours", "start-time": 1, "jid": "j"}]}
    pages["/v1/jobs/j/status"] = {"status": "FAILED"}
    cause = "org.apache.flink.runtime.jobmanager.scheduler.NoResourceAvailableException: Could not acquire"
    pages["/v1/jobs/j/exceptions"] = {"exceptionHistory": {"entries": [{"stacktrace": cause}]}}
    assert "jobmanager.scheduler: adaptive" in service.submit(SimpleNamespace(run=object)).ending().advice


def test_a_password_for_flink_is_in_no_message(monkeypatch):
    with serving_answers("s3", monkeypatch) as server, pytest.raises(TokcoreError, match="No Flink") as error:
        server.answer = lambda *request: (401, {}, b"")
        address = server.endpoint.replace("//", "//jo:hunter2@")
        flink.Flink("FlinkRunner", [f"--flink_master={address}"], None).arguments(WORK, "j")
    assert "hunter2" not in str(error.value)


def test_a_flink_job_is_found_by_its_name_if_beam_renames_its_own_handle(master, monkeypatch):
    pages, service = master
    monkeypatch.setattr(flink, "job_name_of", lambda pipeline: "ours")
    pipeline = SimpleNamespace(run=object)
    jobs = [("ours", 2, "new"), ("ours", 1, "old"), ("theirs", 3, "other")]
    pages["/v1/jobs/overview"] = {"jobs": [dict(zip(("name", "start-time", "jid"), job, strict=True)) for job in jobs]}
    assert service.submit(pipeline).name == "Flink job ours (new)"
    pages["/v1/jobs/overview"] = {"jobs": []}
    with pytest.raises(OutOfReach, match="Flink took the job ours"):
        service.submit(pipeline)


@pytest.mark.skipif(not shutil.which("sh") or os.uname().sysname != "Linux", reason="the image has GNU sed")
def test_the_image_can_have_another_beam(tmp_path):
    step = re.search(r"RUN (grep .*\n.*)", (ROOT / "configs/dataflow/Dockerfile").read_text())[1]
    path = shutil.copy(ROOT / "constraints.txt", tmp_path)

    def pins_after(version=None):
        if version:
            subprocess.run(["sh", "-c", step], cwd=tmp_path, env=os.environ | {"BEAM_VERSION": version}, check=True)
        with open(path) as file:
            return dict(line.split("==") for line in file.read().split())

    pins = pins_after()
    assert pins_after(pins["apache-beam"]) == pins
    assert pins_after("2.76.0") == {name: pins[name] for name in ("tokenizers", "sentencepiece", "fastokens", "regex")}
