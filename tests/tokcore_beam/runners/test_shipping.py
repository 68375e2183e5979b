import os
import shutil
import subprocess
import sys
from importlib import metadata

import pytest
from apache_beam.options.pipeline_options import PipelineOptions, SetupOptions

from tests.support import ROOT, files_in, write
from tokcore_beam.runners.shipping import pack_wheel, pins, ship

pytestmark = pytest.mark.slow

PIP_INSTALL = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target"]


def test_a_checkout_a_git_url_and_a_wheel_all_ship_the_same_code(tmp_path):
    repository = tmp_path / "repository"
    for name in ("tokcore", "pipelines"):
        shutil.copytree(ROOT / name, repository / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, repository)
    for command in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-mt"]):
        subprocess.run(["git", "-C", repository, *command], check=True, capture_output=True)

    def install(source, name):
        subprocess.run([*PIP_INSTALL, tmp_path / name, source], check=True)
        return tmp_path / name

    def shipped_from(site):
        code = "import pathlib, tokcore_beam.runners.shipping as s; print(s.__file__, s.pack_wheel(pathlib.Path.cwd()))"
        how = {"cwd": site, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
        module, wheel = subprocess.check_output([sys.executable, "-B", "-c", code], **how).split()
        assert module.startswith(str(site))
        return wheel

    from_git = install(f"git+{repository.as_uri()}", "git")
    from_wheel = install(pack_wheel(tmp_path), "wheel")
    sites = [from_wheel, install(shipped_from(from_git), "a"), install(shipped_from(from_wheel), "b")]
    for package in ("tokcore/**/*", "tokcore_beam/**/*"):
        assert [files_in(site, package) for site in sites] == [files_in(from_git, package)] * 3 != [{}] * 3


def test_pins_follow_dependencies_and_extras_and_leave_out_beam():
    plain, cloud = pins([]), pins(["gcs"])
    assert plain["markdown-it-py"] == metadata.version("markdown-it-py")  # Needed by rich.
    assert "gcsfs" in cloud.keys() - plain.keys()
    assert not {"apache-beam", "s3fs", "pytest"} & cloud.keys()


def test_a_users_own_requirements_and_packages_are_kept(tmp_path):
    theirs = write(tmp_path / "theirs.txt", "Rich==13.0.0\nadlfs\n")
    options = PipelineOptions([f"--requirements_file={theirs}", "--extra_package=mine.whl"])
    ship(options, tmp_path, [], pinned=True)
    lines = (tmp_path / "requirements.txt").read_text().lower().split()
    assert [line for line in lines if line.startswith(("rich", "adlfs"))] == ["rich==13.0.0", "adlfs"]
    assert f"numpy=={metadata.version('numpy')}" in lines
    assert options.view_as(SetupOptions).extra_packages[0] == "mine.whl"
