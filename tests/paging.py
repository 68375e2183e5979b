"""Lowers the limits, so that a few files take the paths that millions do."""

from tokcore.core.units import UnitSizes


def shrink_units(monkeypatch):
    monkeypatch.setattr("tokcore.sources.reader.UNIT_SIZES", UnitSizes(4000, 4000, small_file=1))


def lower_limits(monkeypatch, shards=4, entries=3):
    monkeypatch.setattr("tokcore.dataset.manifest_writer.MOST_UNPAGED_SHARDS", shards)
    monkeypatch.setattr("tokcore.dataset.pages.PAGE_ENTRIES", entries)
    monkeypatch.setattr("tokcore.dataset.inventory._EXTENTS_A_SPAN", 1)
    monkeypatch.setattr("tokcore.dataset.commit.WORTH_SHARING", 0)
    monkeypatch.setattr("tokcore.dataset.commit._MOVES_A_TASK", 4)
    monkeypatch.setattr("tokcore.dataset.commit._DELETIONS_A_TASK", 4)
