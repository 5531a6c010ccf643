"""What setup.py builds, with and without nvcc. Builds start from an sdist, as a user's would."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from carnet.kernels import extension

ROOT = Path(__file__).parents[1]
POOL_ONES = """
import torch
from carnet.kernels import extension, pool
expect = pool.expect_twin if extension.obstacle() else pool.expect_extension
print(extension.LIBRARY, expect.__name__, expect(torch.ones(1, 3, 1))[0].item(), sep="\\n")
"""
needs_nvcc = pytest.mark.skipif(
    not shutil.which("nvcc") and os.environ.get("CI") != "true", reason="needs nvcc"
)


def python(*arguments, cwd, **environment):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])  # Has ninja.
    environment = {**os.environ, "PATH": path, "CARNET_CUDA_ARCHS": "80", **environment}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def build(kind, source, **environment):
    code = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    return python("-c", code, cwd=source, **environment)


def install(source, **environment):
    """Build a wheel and unpack it beside `source`."""
    result = build("wheel", source, **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    (wheel,) = source.glob("dist/*.whl")
    shutil.unpack_archive(wheel, source.parent / "site", "zip")
    return source.parent / "site"


def pool_ones(site):
    result = python("-c", POOL_ONES, cwd=site.parent, PYTHONPATH=str(site))
    assert result.returncode == 0, result.stderr
    library, *rest = result.stdout.splitlines()
    assert Path(library) == site / "carnet/kernels" / extension.LIBRARY.name
    return rest


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    checkout = tmp_path_factory.mktemp("sdist") / "checkout"
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "*venv")
    shutil.copytree(ROOT, checkout, ignore=litter)
    result = build("sdist", checkout)
    assert result.returncode == 0, result.stderr
    (archive,) = checkout.glob("dist/*.tar.gz")
    return archive


@pytest.fixture
def source(sdist, tmp_path):
    folder = tmp_path / "a folder with spaces"
    shutil.unpack_archive(sdist, folder, filter="data")
    return next(folder.iterdir())


@needs_nvcc
def test_a_wheel_carries_a_working_extension(source):
    assert pool_ones(install(source)) == ["expect_extension", "1.0"]


@needs_nvcc
def test_a_compile_error_fails_the_build(source):
    (source / "csrc/noise.cuh").write_text("#error broken on purpose\n")
    result = build("wheel", source)
    assert result.returncode != 0
    assert "broken on purpose" in result.stdout
    assert "CARNET_CUDA_ARCHS=none" in result.stderr


def test_without_nvcc_pooling_uses_its_twin(source, tmp_path):
    site = install(source, PATH=str(tmp_path), CUDA_HOME=str(tmp_path))
    assert pool_ones(site) == ["expect_twin", "1.0"]


def test_a_wheel_holds_the_whole_package_and_nothing_else(source):
    def files(folder):
        paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
        return {path for path in paths if path.suffix not in (".pyc", ".so")}

    site = install(source, CARNET_CUDA_ARCHS="none")
    kernels = {"kernels" / path for path in files(ROOT / "kernels")}
    assert files(site / "carnet") == files(ROOT / "carnet") | kernels
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["carnet"]


def test_a_checkout_that_shadows_the_install_says_so(source):
    site = install(source, CARNET_CUDA_ARCHS="none")
    arguments = "-S", "-c", "import carnet"  # -S hides this environment's own install.
    assert python(*arguments, cwd=site.parent, PYTHONPATH=str(site)).returncode == 0
    assert "pip install -e ." in python(*arguments, cwd=source, PYTHONPATH=str(site)).stderr
