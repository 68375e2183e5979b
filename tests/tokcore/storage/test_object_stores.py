import gzip
import sys
import time
from urllib.parse import unquote

import fsspec
import pytest

from tests.support import AS_CLUSTER, GPT2, files_in, ids_in, model, sentences, spawn, texts_in, write, write_lines
from tokcore.dataset import lease
from tokcore.shards.folder import Folder

pytestmark = pytest.mark.slow
RUN = ("run", "--tokenizer", "bytes")


def fill(store, count=7):
    """Gives the texts, in order."""
    texts = [sentences(20, seed) for seed in range(count)]
    for seed, part in enumerate(texts):
        store.put(f"in/{seed}.txt", write_lines(f"in/{seed}.txt", part).read_bytes())
    return [text for part in texts for text in part]


@pytest.mark.parametrize("format", ["bin", "parquet"])
def test_a_remote_run_equals_a_local_one_and_is_incremental(cli, store, small_units, format):
    texts = fill(store)
    store.put("in/_SUCCESS", "")
    remote = (*RUN, "--input", f"{store.url}/in", "--output", f"{store.url}/out", "--format", format, "--json")
    cli(*remote)
    assert texts_in(f"{store.url}/out") == texts
    big = write_lines("in/1.txt", sentences(200, 9)).read_bytes()  # Split among several units.
    store.put("in/1.txt", big)
    store.put("in/8.txt.gz", write("in/8.txt.gz", gzip.compress(b"new\n")).read_bytes())
    store.fs.rm_file(f"{store.url}/in/0.txt")
    write("in/0.txt", "").unlink()
    assert cli(*remote).json["units"] == {"processed": -(-len(big) // 4000) + 1, "reused": 5, "removed": 1}
    cli(*RUN, "--input", "in", "--output", "out", "--format", format)
    assert store.files("out/train") == files_in("out/train")
    assert store.files("out/_tokcore/work") == {}
    assert store.later_pages > 0
    cli("verify", f"{store.url}/out", "--sample", 3)


def test_a_directory_bucket_takes_globs_and_a_shared_commit(cli, directory_bucket, small_units, monkeypatch):
    store, texts = directory_bucket, fill(directory_bucket)
    monkeypatch.setattr("tokcore.dataset.commit.WORTH_SHARING", 0)
    monkeypatch.setattr("tokcore.dataset.pages.PAGE_ENTRIES", 1)
    run = (*RUN, "--max-shrink", "100%", "--input")
    cli(*run, f"{store.url}/in/[0-6].txt", "--output", f"{store.url}/out", *AS_CLUSTER)
    assert texts_in(f"{store.url}/out") == texts
    store.put("in/1.txt", write("in/1.txt", "new").read_bytes())
    cli(*run, f"{store.url}/in/1*", "--output", f"{store.url}/out", *AS_CLUSTER)
    cli(*run, "in/1*", "--output", "out")
    assert store.files("out/train") == files_in("out/train") != {}


def test_globs_and_a_remote_tokenizer(cli, store):
    for name in ("tokenizer.json", "config.json"):
        store.put(f"model/{name}", (model(GPT2) / name).read_bytes())
    for name in ("in/a/x[1].txt", "in/a/b c.txt", "in/a/other.jsonl", "in/top.txt"):
        store.put(name, "Hello world")
    inputs = (f"{store.url}/in/a/x[1].txt", f"{store.url}/in/*/*.txt")
    cli("run", "--input", *inputs, "--output", "out", "--tokenizer", f"{store.url}/model", "--eos")
    assert ids_in("out") == [[15496, 995, 50256]] * 2
    assert "No input files" in cli(*RUN, "--input", f"{store.url}/none/*", "--output", "other", code=1).err


def test_transient_errors_are_ridden_out(cli, store, small_units):
    texts = fill(store, 3)
    failed = set()

    def fail_each_kind_once(method, target, body):
        kind = (method, "/in/" in unquote(target), "prefix=" in target, b".bin" in target.encode() + body)
        return None if kind in failed else failed.add(kind) or 503

    store.fault = fail_each_kind_once
    cli(*RUN, "--input", f"{store.url}/in", "--output", f"{store.url}/out")
    assert len(failed) >= 6
    assert texts_in(f"{store.url}/out") == texts


@pytest.mark.parametrize("refused", [b".bin", b"manifest.json"])
def test_a_failed_upload_leaves_the_dataset_whole_and_the_next_run_finishes(cli, store, small_units, refused):
    run = (*RUN, "--input", "in", "--output", f"{store.url}/out")
    before = fill(store, 2)
    cli(*run)
    after = fill(store, 3)
    store.fault = lambda method, target, body: method in ("PUT", "POST") and refused in target.encode() + body and 403
    assert "Cannot write" in cli(*run, code=1).err
    store.fault = lambda *_: None
    assert texts_in(f"{store.url}/out") == before
    cli("verify", f"{store.url}/out")
    cli(*run)
    assert texts_in(f"{store.url}/out") == after


def test_a_lease_from_another_machine_blocks_until_it_runs_out(cli, store, monkeypatch):
    run = (*RUN, "--input", write("a.txt", "x"), "--output", f"{store.url}/out")
    folder = Folder(f"{store.url}/out")
    lease._take(folder, lease.Lease("theirs", "process 1 on elsewhere", "elsewhere", time.time() + 60))
    assert "process 1 on elsewhere" in cli(*run, code=1).err
    lease._write(folder, lease.Lease("theirs", "process 1 on elsewhere", "elsewhere", time.time() - 1))
    cli(*run)
    with pytest.raises(Exception, match="taken over"):
        lease.renew(folder, "theirs")


def test_a_dead_run_from_this_machine_does_not_block(cli, store, monkeypatch):
    run = (*RUN, "--input", write("a.txt", "x"), "--output", f"{store.url}/out")
    with monkeypatch.context() as dying:
        dying.setattr(lease, "release", lambda *_: None)
        with lease.hold(Folder(f"{store.url}/out")):
            assert "Another run" in cli(*run, code=1).err
    assert "lease.json" in store.files("out/_tokcore")
    cli(*run)


def test_a_foreign_prefix_is_refused(cli, store):
    store.put("out/theirs.csv", "x")
    assert "theirs.csv" in cli(*RUN, "--input", write("a.txt", "x"), "--output", f"{store.url}/out", code=1).err
    assert list(store.files("out")) == ["theirs.csv"]


@pytest.mark.parametrize(("scheme", "module", "extra"), [("gs", "gcsfs", "gcs"), ("s3", "s3fs", "s3")])
def test_a_missing_extra_is_named(cli, monkeypatch, scheme, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, scheme, raising=False)
    assert scheme not in fsspec.registry
    assert f"tokcore[{extra}]" in cli(*RUN, "--input", f"{scheme}://b/in", "--output", "out", code=2).err


def test_the_hub_as_input(cli):
    """A model's file stands in for a dataset's: they are read alike."""
    url = "hf://google-bert/bert-base-uncased/vocab.t*"
    run = (*RUN, "--input", url, "--output", "out", "--json")
    assert cli(*run).json["counts"]["written"] == 30522
    assert texts_in("out")[101:103] == ["[CLS]", "[SEP]"]
    assert cli(*run).json["units"]["processed"] == 0


def test_the_real_program_which_leaves_out_beams_connectors(store, tmp_path):
    source = store.put("in/a.txt", "one\ntwo")
    done = spawn(*RUN, "--input", source, "--output", f"{store.url}/out", "--quiet", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert texts_in(f"{store.url}/out") == ["one", "two"]
