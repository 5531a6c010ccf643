"""Installs kernels/ as carnet.kernels, and builds csrc/ into it wherever nvcc exists."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from ninja import Writer
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ARCHITECTURES = ["80", "86", "89", "90", "100", "120"]
FLAGS = [
    "-O3",
    "-std=c++17",
    "-shared",
    "-cudart=static",
    "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-strict-aliasing",
    "-Xlinker=--exclude-libs,ALL",  # Keeps our CUDA runtime apart from torch's.
]
REQUESTED = os.environ.get("CARNET_CUDA_ARCHS", "").replace(",", " ").split()


def find_nvcc() -> str | None:
    if sys.platform != "linux" or REQUESTED == ["none"]:
        return None
    home = os.environ.get("CUDA_HOME")
    if home:
        return shutil.which(f"{home}/bin/nvcc") or shutil.which("nvcc")
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def targets(nvcc: str) -> list[str]:
    """Machine code for each architecture, and the oldest one's PTX, which newer cards can run."""
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    chosen = REQUESTED or [number for number in ARCHITECTURES if f"sm_{number}" in known]
    oldest = min(chosen, key=int)
    codes = [f"sm_{number}" for number in chosen] + [f"compute_{oldest}"]
    return [f"-arch=compute_{oldest}", f"-code={','.join(codes)}"]


class BuildWithNvcc(build_ext):
    """Builds a plain shared library. It needs neither torch's headers nor Python's."""

    def build_extension(self, extension: Extension) -> None:
        assert NVCC
        command = shlex.join([NVCC, *FLAGS, *targets(NVCC)]).replace("$", "$$")
        library = self.get_ext_fullpath(extension.name)
        script = Path(self.build_temp, "build.ninja")
        script.parent.mkdir(parents=True, exist_ok=True)
        with script.open("w") as file:
            ninja = Writer(file)
            ninja.variable("builddir", self.build_temp)
            ninja.rule("nvcc", f"{command} --threads 0 $in -o $out")
            ninja.build(library, "nvcc", extension.sources, implicit=extension.depends)
        if subprocess.run(["ninja", "-f", script]).returncode:
            sys.exit(
                "error: nvcc could not build the CUDA extension; its messages are above. "
                "Set CARNET_CUDA_ARCHS=none to install without it."
            )


NVCC = find_nvcc()
POOLING = Extension(
    "carnet.kernels.libpool",
    sources=["csrc/pool.cu"],
    depends=sorted(map(str, Path("csrc").glob("*.cuh"))),
    py_limited_api=True,
)

setup(
    packages=[
        *find_packages(include=["carnet", "carnet.*"]),
        *(f"carnet.{name}" for name in find_packages(include=["kernels", "kernels.*"])),
    ],
    package_dir={"carnet": "carnet", "carnet.kernels": "kernels"},
    package_data={"": ["py.typed", "*.csv"]},
    ext_modules=[POOLING] if NVCC else [],
    cmdclass={"build_ext": BuildWithNvcc},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},  # One wheel serves every Python.
)
