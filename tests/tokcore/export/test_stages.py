"""An export's stages, called one after another with no pipeline."""

import pickle
from collections import Counter
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

import tokcore_beam
from tests.exporting import packed_texts
from tests.support import files_in, ids_in, manifest_of, sentences, texts_in, write_lines
from tokcore import storage
from tokcore.core.columns import IDS, INPUT, LENGTH, MASK, TYPE_IDS
from tokcore.core.ragged import Ragged
from tokcore.core.schema import Schema
from tokcore.dataset import lease
from tokcore.dataset.commit import Commit
from tokcore.export import selectors
from tokcore.export.options import ExportOptions
from tokcore.export.outline import outline, prepare
from tokcore.export.packing import concatenated
from tokcore.export.plan import Limits
from tokcore.export.selectors.selector import Selector
from tokcore.export.shape import Shape, settled, shape_of
from tokcore.export.sources import open_sources
from tokcore.export.stages import plan_export, ready_to_run, stages_of, write_plan
from tokcore.shards.folder import Folder

TEXTS = sentences(200)
TINY = Limits(piece_bytes=2000, most_pieces=5, memory_bytes=6000, prefetch_bytes=2500)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    home = tmp_path_factory.mktemp("source")
    return tokcore_beam.run(input=write_lines(home / "a.txt", TEXTS * 2), output=home / "out", tokenizer="bytes").output


def export(source, output, limits=TINY, times=1, **given):
    """Does each task `times`, from the last to the first, and from a pickle. Gives the most working files seen."""
    folder, options, most_files = Folder(str(output)), ExportOptions(**given), 0
    sources = open_sources([source], folder)
    options = settled(options, sources)
    shape = shape_of(sources, options)
    with lease.hold(folder) as run:
        notes = prepare(sources, options, shape)
        wanted = outline(sources, options, shape, notes)
        plan, pieces = plan_export(folder, sources, options, shape, wanted, limits)
        write_plan(plan, pieces, sources, wanted, notes)
        pickled = pickle.dumps(plan)
        assert len(pickled) < 2000
        plan = pickle.loads(pickled)
        for stage in ready_to_run(plan, stages_of(plan), Commit.begin(folder, run, None, plan.fingerprint)):
            results = []
            for task in list(stage.tasks())[::-1] * times:
                results += pickle.loads(pickle.dumps(stage.do))(*task, lambda _: None)
            names = storage.list_files(folder.at("_tokcore/work/export"))
            most_files = max(most_files, sum(not name.startswith("finished-") for name in names))
            for _ in range(times):
                stage.finish(results)
    return most_files


@pytest.mark.parametrize("options", [{"shuffle": 1, "pack": 50, "pack_mode": "best-fit"}, {"format": "nanogpt"}])
def test_every_stage_may_run_twice_and_on_any_number_of_pieces(source, tmp_path, options):
    export(source, tmp_path / "once", Limits(), dedup=True, no_eos=True, **options)
    most_files = export(source, tmp_path / "twice", times=2, dedup=True, no_eos=True, **options)
    assert files_in(tmp_path / "twice", "train*/*") == files_in(tmp_path / "once", "train*/*")
    assert ids_in(tmp_path / "twice") == ids_in(tmp_path / "once")
    assert 10 < most_files <= 15 * TINY.most_pieces + 3


def test_dedup_keeps_the_first_and_packing_loses_no_token(source, tmp_path):
    export(source, tmp_path, dedup=True, pack=64, no_eos=True)
    assert "".join(map("".join, packed_texts(tmp_path, encoding="latin-1"))) == "".join(TEXTS).encode().decode(
        "latin-1"
    )
    assert manifest_of(tmp_path)["counts"]["dropped"] == {"duplicate": 200}


def test_a_selector_sets_the_copies_and_names_its_drops(source, tmp_path, monkeypatch):
    def none_one_or_two(plan, split, number):
        piece = plan.piece(split, number)
        return np.arange(piece.first, piece.first + len(piece)) % 3

    monkeypatch.setattr(selectors, "SELECTORS", [*selectors.SELECTORS, Selector("third", bool, none_one_or_two)])
    export(source, tmp_path, dedup=True, shuffle=1)
    texts = texts_in(tmp_path)
    assert Counter(texts) == +Counter({text: number % 3 for number, text in enumerate(TEXTS)})
    assert sum(a == b for a, b in pairwise(texts)) < 10
    counts = manifest_of(tmp_path)["counts"]
    assert (counts["read"], counts["written"], counts["dropped"]) == (466, 199, {"duplicate": 200, "third": 67})


def test_every_per_token_column_is_cut_and_padded_with_the_ids():
    ids, types = Ragged.from_lists([[1, 2, 3, 4], [5, 6, 7]]), pa.array([[0, 0, 1, 1], [0, 1, 1]], pa.list_(pa.int8()))
    documents = pa.record_batch({LENGTH: pa.array([4, 3], pa.int32()), IDS: ids.to_bytes(), TYPE_IDS: types})
    schema = Schema(sequences=(INPUT.with_only([MASK, TYPE_IDS]).padded(3),), is_packed=True)
    shape = Shape(schema, 1, "int32", columns=[TYPE_IDS], left_out=[], pad_id=9)
    rows = pa.Table.from_batches(concatenated([documents], 0, 0, 3, shape)).to_pydict()
    assert rows[IDS] == [[1, 2, 3], [4, 5, 6], [7, 9, 9]]
    assert rows[TYPE_IDS] == [[0, 0, 1], [1, 0, 1], [1, 0, 0]]
