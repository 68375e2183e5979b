"""What needs no cluster: refusals, messages, and the graph that a cluster gets. tests/clusters has the rest."""

import json
import shutil
from types import SimpleNamespace

import pytest

from tests.support import (
    AS_CLUSTER,
    GPT2,
    ROOT,
    before_the_graph,
    ids_in,
    imports_beam,
    model,
    reference,
    texts_in,
    write,
)
from tokcore.core.errors import StepError, StorageError
from tokcore.core.options import options_of
from tokcore.run.options import RunRequest
from tokcore_beam.runners.service import ClusterSupervision, FinalState, explain, failure_left_by_worker
from tokcore_beam.work import NO_TASKS, Work

CLOUD = ["--runner=DataflowRunner", "--input=gs://b/in", "--output=gs://b/out"]
COMPLETE = [*CLOUD, "--project=p", "--region=r", "--temp_location=gs://b/temp"]
FLINK = ["--runner=FlinkRunner"]
RUN = ("run", "--tokenizer", "bytes")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--runner=FlinkRuner"], "Did you mean FlinkRunner?"),
        ([*COMPLETE, "--input=a.txt"], "cannot reach a.txt"),
        ([each.replace("gs://b/out", "out") for each in COMPLETE], "cannot reach out"),
        ([*CLOUD, "--project", "p"], "needs --region REGION --temp_location gs://BUCKET/temp,"),
        ([*CLOUD, "--project=p", "--region=r", "--temp_location=/tmp"], "--temp_location /tmp is no folder in a"),
        ([*COMPLETE, "--workers=2", "--num_workers", "3"], "--workers sets --num_workers"),
        (COMPLETE, "pip install '.[dataflow]'"),
        (["--runner=portable"], "needs --job_endpoint"),
        ([*FLINK, "--workers=2", "--parallelism=3"], "--workers sets --parallelism"),
        ([*FLINK, "--flink_job_server_jar=no.jar"], "There is no file no.jar"),
        ([*FLINK, "--no-wait"], "Give the --flink_master"),
        ([*FLINK, "--no-wait", "--flink_master=localhost:9", "--environment_type=LOOPBACK"], "LOOPBACK workers"),
        (["--runner=PrismRunner", "--no-wait"], "runs it from this process"),
    ],
)
def test_a_job_that_cannot_succeed_is_refused_before_any_work(cli, monkeypatch, tmp_path, arguments, said):
    monkeypatch.delenv("CLOUDSDK_COMPUTE_REGION", raising=False)
    monkeypatch.setattr("tokcore_beam.runners.dataflow.find_spec", lambda name: None)
    paths = [] if "--runner=DataflowRunner" in arguments else ["--input", write("a.txt", "x"), "--output", "out"]
    assert said in cli(*RUN, *paths, *arguments, code=2).err
    assert not (tmp_path / "out").exists()


def test_a_flink_that_is_down_is_named_and_the_folder_stays_free(cli):
    job = [*RUN, "--input", write("a.txt", "x"), "--output", "out"]
    assert "No Flink answers at http://127.0.0.1:9." in cli(*job, *FLINK, "--flink_master=127.0.0.1:9", code=1).err
    cli(*job)
    assert not imports_beam(*job, *FLINK, "--flink_master=127.0.0.1:9")


def test_a_commit_on_a_new_worker_does_not_miss_the_lease_that_it_gave_up(cli, monkeypatch, tmp_path):
    monkeypatch.setattr("tokcore_beam.runners.service._LEASE_CHECK_SECONDS", -1)
    cli(*RUN, "--input", write("a.txt", "x\ny"), "--output", "out", *AS_CLUSTER)
    assert texts_in("out") == ["x", "y"]
    assert not (tmp_path / "out/_tokcore/lease.json").exists()


def test_workers_need_no_tokenizer_on_the_launchers_disk(cli, monkeypatch, tmp_path):
    tokenizer = shutil.copytree(model(GPT2), tmp_path / "tokenizer")
    monkeypatch.setattr("tokcore_beam.runners.cluster._job_name", lambda *_: shutil.rmtree(tokenizer) or "job")
    cli("run", "--input", write("a.txt", "Hello world"), "--output", "out", "--tokenizer", tokenizer, *AS_CLUSTER)
    assert ids_in("out") == [list(reference(GPT2)("Hello world").ids)]


def test_the_cause_is_picked_out_of_a_clusters_log():
    java = "org.apache.flink.runtime.JobException: Recovery is suppressed\n\tat a.B.c(B.java:1)\nCaused by: "
    python = f'{java}java.lang.RuntimeException: Error received: Traceback:\n  File "x.py", line 1\n'
    assert "j: KeyError: 'k'. See" in str(explain("j", FinalState("FAILED", f"{python}KeyError: 'k'\n\n\tat a.B.c")))
    assert "lack tokcore" in str(explain("j", FinalState("FAILED", f"{python}ImportError: No module named 'tokcore'")))


def test_the_flex_template_offers_every_option_of_a_job():
    parameters = json.loads((ROOT / "configs/dataflow/metadata.json").read_text())["parameters"]
    offered = {each["name"]: not each.get("isOptional") for each in parameters}
    wanted = {each.name: each.required for each in options_of(RunRequest) if each.name != "dry_run"}
    assert offered == wanted | {"sdk_container_image": False}


def test_the_image_has_the_pinned_beam():
    pins = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().split())
    assert f"ARG BEAM_VERSION={pins['apache-beam']}\n" in (ROOT / "configs/dataflow/Dockerfile").read_text()


def test_a_retry_skips_finished_units_and_still_commits(cli, monkeypatch):
    """The job's first attempt finishes its only unit, and is lost before the commit."""
    before_the_graph(monkeypatch, lambda run: (run(), write("a.txt", "reading this would fail")))
    cli(*RUN, "--input", write("a.txt", "x\ny"), "--output", "out", *AS_CLUSTER)
    assert texts_in("out") == ["x", "y"]


@pytest.mark.parametrize(
    ("cancel", "said"),
    [(lambda: True, "Cancelled job j."), (lambda: 1 / 0, "Could not cancel job j: division by zero. Ask around.")],
)
def test_ctrl_c_cancels_the_job_and_frees_the_folder(cli, monkeypatch, tmp_path, cancel, said):
    def interrupt():
        raise KeyboardInterrupt

    job = SimpleNamespace(
        name="job j", how_to_cancel="Ask around.", starts_later=False, ending=interrupt, cancel=cancel
    )
    monkeypatch.setattr("tokcore_beam.runners.service.Service.submit", lambda *_: job)
    assert said in cli(*RUN, "--input", write("a.txt", "x"), "--output", "out", *AS_CLUSTER, code=130).err
    assert not (tmp_path / "out/_tokcore/lease.json").exists()


def test_a_workers_error_reaches_the_launcher_with_its_type_and_notes(tmp_path):
    note, sent = str(tmp_path / "note.json"), StepError("a.txt, line 1: bad.")
    sent.add_note("Traceback\n  File x.py")
    work = Work(NO_TASKS, [], failure_note=note)
    with pytest.raises(StorageError), ClusterSupervision(work).watching():
        raise StorageError("A retry may cure this.")
    assert failure_left_by_worker(work) is None
    with pytest.raises(StepError), ClusterSupervision(work).watching():
        raise sent
    got = failure_left_by_worker(work)
    assert (type(got), got.args, got.__notes__) == (StepError, sent.args, sent.__notes__)
