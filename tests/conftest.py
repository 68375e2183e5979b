import gc
import json
import os
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings

from tests.support import with_a_tokenizer
from tokcore.core.units import UnitSizes
from tokcore_beam.cli.main import main

pytest_plugins = ["tests.hub", "tests.stores"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# No cloud client may find real credentials, or look for them at a metadata address.
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
    FSSPEC_GCS='{"token": "anon"}',
    FSSPEC_GS='{"token": "anon"}',
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    NO_GCE_CHECK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
)


def pytest_collection_finish():
    """Beam leaves so many objects behind that collecting them over and over would take much of the tests' time."""
    gc.freeze()
    gc.set_threshold(50_000)


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Calls the command line in this process, from an empty folder, and requires the exit `code`, if not None."""
    monkeypatch.chdir(tmp_path)
    # Or a slow machine would add lines of progress to what a test reads.
    monkeypatch.setattr("tokcore_beam.cli.terminal._FIRST_LINE_SECONDS", 3600)

    def call(*arguments, code=0):
        capsys.readouterr()
        result = Result(main(with_a_tokenizer(arguments)), *capsys.readouterr())
        assert code in (None, result.code), result.err
        assert not result.err.startswith("tokcore: Unexpected"), result.err
        return result

    return call


@pytest.fixture
def small_units(monkeypatch):
    """Shrinks units, blocks and groups, so that a few kilobytes take every path that gigabytes do."""
    monkeypatch.setattr("tokcore.sources.reader.UNIT_SIZES", UnitSizes(4000, 4000, small_file=1))
    monkeypatch.setattr("tokcore.sources.reader.read_unit.__defaults__", (700,))
