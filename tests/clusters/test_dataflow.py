"""The whole submission, against a mock of the service and the storage emulator."""

import contextlib
import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
from importlib import metadata

import apache_beam as beam
import pytest
from apache_beam.portability.api import beam_runner_api_pb2
from google.cloud import dataflow

from tests.clusters import dataflow_api
from tests.exporting import EVERY_SELECTOR, make_mixable, shrink
from tests.support import ROOT, files_in, manifest_of, write
from tokcore.core.stage import Stage
from tokcore_beam.jobs.lifecycle import choose_runner
from tokcore_beam.runners.base import RunnerOptions
from tokcore_beam.work import Size, Work

JOB = ROOT / "configs/dataflow/job.toml"


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setattr("apache_beam.internal.gcp.auth._Credentials.get_service_credentials", lambda options: None)
    with dataflow_api.serving() as api:
        yield api


@pytest.fixture
def cloud(api, gcs):
    return [f"--temp_location={gcs.url}/temp", f"--dataflow_endpoint={api.endpoint}"]


@pytest.fixture
def small_job(gcs, cloud):
    text = gcs.put("text/a.txt", "one two three four five\n")
    return ["run", JOB, "--input", text, "--output", f"{gcs.url}/out", "--tokenizer", "bytes", "--no-eos", *cloud]


def options_of(job):
    return dataflow.Job.to_dict(job)["environment"]["sdk_pipeline_options"]["options"]


def download_staged(gcs, job, folder):
    """What the job tells a worker to fetch, and the graph."""
    graph = write(folder / "pipeline.pb", gcs.fs.cat_file(options_of(job)["pipelineUrl"]))
    (environment,) = beam_runner_api_pb2.Pipeline.FromString(graph.read_bytes()).components.environments.values()
    for each in environment.dependencies:
        name = beam_runner_api_pb2.ArtifactStagingToRolePayload.FromString(each.role_payload).staged_name
        write(folder / name, gcs.fs.cat_file(beam_runner_api_pb2.ArtifactUrlPayload.FromString(each.type_payload).url))
    return graph


def clean_python(folder, staged):
    """Installs Beam alone, and then the staged files as Beam's container does. The packages come from uv's cache."""
    uv, python = [sys.executable, "-m", "uv", "--quiet", "--offline"], folder / "bin/python"
    subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    install = [*uv, "pip", "install", "--python", python]
    subprocess.run([*install, "-c", ROOT / "constraints.txt", f"apache-beam=={beam.__version__}"], check=True)
    subprocess.run([*install, "--no-deps", "-r", staged / "requirements.txt"], check=True)
    wheels = (staged / "extra_packages.txt").read_text().split()
    subprocess.run([*install, "--no-deps", *(staged / name for name in wheels)], check=True)
    subprocess.run([*uv, "pip", "check", "--python", python], check=True)
    return python


def execute(python, graph):
    home = str(graph.parent)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "HF_"))}
    command = [python, "-I", ROOT / "tests/clusters/run_staged.py", graph]
    done = subprocess.run(command, env=environment | {"HOME": home}, cwd=home, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def test_what_is_staged_is_enough_to_commit_the_dataset(cli, api, gcs, cloud, corpus, tokenizer, tmp_path):
    for name, content in files_in(corpus.folder).items():
        gcs.put(f"text/{name}", content)
    paths = ["--input", f"{gcs.url}/text", "--output", f"{gcs.url}/out", "--tokenizer", tokenizer]
    call = ["run", JOB, *paths, *corpus.options, *cloud, "--json"]
    result = cli(*call, "--workers", 3, "--no-wait").json
    (job,) = api.jobs
    (pool,) = job.environment.worker_pools
    assert result["status"] == "submitted" and dataflow_api.JOB_ID in result["job"]
    assert api.place == ("my-project", "us-central1") and job.name.startswith("tokcore-out-")
    assert (pool.num_workers, pool.autoscaling_settings.max_num_workers, pool.machine_type) == (3, 10, "n2-standard-4")
    assert "a cluster job" in cli(*call, code=1).err

    graph = download_staged(gcs, job, tmp_path / "staged")
    assert f"tokenizers=={metadata.version('tokenizers')}\n" in (graph.parent / "requirements.txt").read_text()
    moved = shutil.move(tokenizer, tmp_path / "away")
    ran = execute(clean_python(tmp_path / "worker", graph.parent), graph)
    shutil.move(moved, tokenizer)

    assert ran["tokcore"].startswith(str(tmp_path / "worker"))
    assert shards_in(gcs, "out") == files_in(corpus.local, "[tv]*/*") != {}
    counts = manifest_of(corpus.local)["counts"]
    assert all(ran["counters"][name] == counts[name] for name in ("read", "written", "tokens"))
    assert ran["counters"]["dropped_too_few_words"] == counts["dropped"]["too_few_words"]
    assert ran["counters"]["input_bytes"] == result["bytes_processed"]
    again = cli(*call).json
    assert (again["status"], again["counts"], len(api.jobs)) == ("committed", counts, 1)


def shards_in(gcs, folder):
    return {name: data for name, data in gcs.files(folder).items() if name.startswith(("train/", "val/"))}


def run_as_staged(api, gcs, folder):
    (job,) = api.jobs
    graph = download_staged(gcs, job, folder / "staged")
    return execute(clean_python(folder / "worker", graph.parent), graph)


def test_a_step_a_template_and_a_kernel_need_only_what_is_staged(cli, api, gcs, cloud, chats, tmp_path):
    text = gcs.put("text/chats.jsonl", (chats.folder / "chats.jsonl").read_bytes())
    cli("run", JOB, "--input", text, "--output", f"{gcs.url}/out", *chats.options, *cloud, "--no-wait")
    assert run_as_staged(api, gcs, tmp_path)["counters"]["tokcore_s_Unigram_kernel"] > 8e6
    assert shards_in(gcs, "out") == files_in(chats.local, "train/*") != {}


def test_an_export_with_every_selector_needs_only_what_is_staged(cli, api, gcs, cloud, tmp_path, monkeypatch):
    make_mixable(cli)
    cli("export", *EVERY_SELECTOR, "--output", "local")
    shrink(monkeypatch, most_pieces=2)  # Or it would be one task.
    for source in EVERY_SELECTOR[:2]:
        for name, content in files_in(source).items():
            gcs.put(f"{source}/{name}", content)
    sources = [f"{gcs.url}/{source}" for source in EVERY_SELECTOR[:2]]
    on_dataflow = ["--runner", "DataflowRunner", "--project", "my-project", "--region", "us-central1", *cloud]
    cli("export", *sources, *EVERY_SELECTOR[2:], "--output", f"{gcs.url}/out", *on_dataflow, "--no-wait")
    os.remove("items.txt")
    run_as_staged(api, gcs, tmp_path)
    assert shards_in(gcs, "out") == files_in("local", "[tv]*/*") != {}


@pytest.mark.parametrize(
    ("state", "errors", "said"),
    [
        ("FAILED", ["Traceback:\n  File x\nOSError: No space left", "Workflow failed."], "OSError: No space left. See"),
        (
            "FAILED",
            ["tokcore.core.errors.StorageError: Cannot write x. [while running 'W']"],
            "StorageError: Cannot write x.",
        ),
        ("CANCELLED", [], "as cancelled"),
    ],
)
def test_a_job_that_ends_badly_is_one_line_and_frees_the_folder(cli, api, gcs, small_job, state, errors, said):
    api.state, api.errors = state, errors
    error = cli(*small_job, "--quiet", code=1).err
    assert said in error.splitlines(keepends=True)[-1] and error.splitlines()[-1].startswith("tokcore: ")
    assert "_tokcore/lease.json" not in gcs.files("out")


def test_a_refused_job_frees_the_folder(cli, api, gcs, small_job):
    api.refusal = "Dataflow API has not been used in this project"
    assert api.refusal in cli(*small_job, code=1).err
    assert "_tokcore/lease.json" not in gcs.files("out")


def test_ctrl_c_cancels_the_job(cli, api, gcs, small_job, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("tokcore_beam.runners.service.ProgressCounter.read", interrupt)
    assert "Cancelled Dataflow job tokcore-out-" in cli(*small_job, code=130).err
    assert api.state == "CANCELLED" and "_tokcore/lease.json" not in gcs.files("out")


def test_a_job_out_of_sight_keeps_the_folder(cli, gcs, small_job, monkeypatch):
    monkeypatch.setattr("tokcore_beam.runners.service._PATIENCE_SECONDS", 0)
    monkeypatch.setattr("tokcore_beam.runners.dataflow._DataflowJob.ending", lambda job: 1 / 0)
    assert f"gcloud dataflow jobs cancel {dataflow_api.JOB_ID}" in cli(*small_job, code=1).err
    assert "_tokcore/lease.json" in gcs.files("out")


def test_work_with_no_folder_shows_progress_by_its_counter(api, cloud):
    shown, api.counter = [], 40

    def report(done):
        shown.append(done)
        api.state = "DONE"

    arguments = ["--project=my-project", "--region=us-central1", *cloud]
    runner = choose_runner(RunnerOptions(runner="dataflow"), arguments, lambda total: contextlib.nullcontext(report))
    runner.check([])
    runner.execute(Work(Size(100, 1), [Stage.without_tasks("Nothing")]))
    assert shown == [40, 100]


def test_an_image_of_ones_own_gets_the_wheel_and_no_requirements(cli, api, small_job):
    cli(*small_job, "--sdk_container_image", "example.com/tokcore:1", "--no-wait")
    (pool,) = api.jobs[0].environment.worker_pools
    names = [package.name for package in pool.packages]
    assert pool.worker_harness_container_image == "example.com/tokcore:1"
    assert "requirements.txt" not in names and any(name.endswith(".whl") for name in names)


def test_the_flex_launcher_writes_a_job_that_commits_and_then_an_empty_one(api, gcs, cloud, tmp_path):
    launch = runpy.run_path(str(ROOT / "configs/dataflow/launcher.py"))["launch"]
    inputs = [gcs.put("a.txt", "ab\n"), gcs.put("b c.txt", "c\n")]
    given = [f"--input={shlex.join(inputs)}", f"--output={gcs.url}/out", "--max_length=4", "--split="]
    given += ["--tokenizer=bytes", "--pad=true", "--eos=false"]
    added = ["--runner=DataflowRunner", "--project=my-project", "--region=us-central1", "--job_name=nightly", *cloud]
    added += ["--labels=goog-dataflow-provided-template-type=flex", "--new_flag_of_the_service=1"]
    graphs = []
    for template in (f"{gcs.url}/first", f"{gcs.url}/second"):
        assert launch([*given, *added, f"--template_location={template}"]) == 0
        job = dataflow.Job.from_json(gcs.fs.cat_file(template))
        assert job.name == "nightly" and api.jobs == []
        graphs.append(download_staged(gcs, job, tmp_path / template.rpartition("/")[2]))
        if len(graphs) == 1:
            execute(sys.executable, graphs[0])
    counts = json.loads(gcs.files("out")["manifest.json"])["counts"]
    assert (counts["written"], counts["tokens"], counts["padding"]) == (2, 3, 5)
    assert [b"Tokenize" in graph.read_bytes() for graph in graphs] == [True, False]
