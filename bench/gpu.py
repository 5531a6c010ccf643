"""Every check and benchmark that needs a card, in parts that each stop after five minutes.

With no part, it lists them. A missing package is first installed into build/, with no network.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SITE = ROOT / "build" / "site"
LIMIT = 295  # seconds

INSTALL = "python -m pip install --quiet --no-index --no-build-isolation --no-deps --editable ."
CHECK = "python -m carnet check --device cuda"
SANITIZER = "env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --tool"
SPEED = "python -m bench.speed --device cuda"
SCALING = "python bench/scale_channels.py --device cuda"
KINDS = ("product", "gathering", "whole_rows", "weight_gradient")
TUNED = "--shapes ETTh1 Weather Solar ECL PEMS03 Traffic Wide8k"
UNTUNED = "--shapes Widths Lookback336 Long720 Batch1 Batch256"

# The most telling come first. Parts that skip compiling ahead follow one that does only that.
PARTS = {
    "check": CHECK,
    "parity": "python -m pytest tests/test_parity.py -q -n 8",
    "compile": f"{SPEED} step forward --ahead only",
    "step": f"{SPEED} step report --ahead skip {TUNED}",
    "forward": f"{SPEED} forward report --ahead skip {TUNED}",
    **{tool: f"{SANITIZER} {tool} {CHECK}" for tool in ("memcheck", "racecheck", "initcheck")},
    "profile": f"{SPEED} profile count report --contenders fused",
    "interfaces": f"{SPEED} latency loop fit startup report",
    "score": f"{SPEED} score report",
    "size": f"{SPEED} huge-step huge-forward huge-parity huge-gradients report",
    "untuned": f"{SPEED} step forward report --ahead skip {UNTUNED}",
    "scaling-compile": f"{SCALING} --ahead only",
    "scaling": f"{SCALING} --ahead skip",
    **{f"tiles-{kind}": f"python -m bench.speed.tiles {kind}" for kind in KINDS},
    "kernels": "python -m pytest bench/kernels -q --benchmark-columns=median,iqr",
}


def run(command: str, limit: float = LIMIT) -> str:
    """Run `command` in the repository with this Python, and say how it ended."""
    print(f"$ {command}", flush=True)
    words = [sys.executable if word == "python" else word for word in shlex.split(command)]
    try:
        process = subprocess.Popen(words, cwd=ROOT, start_new_session=True)
    except FileNotFoundError:
        return f"{words[0]} is not on the PATH"
    try:
        return f"exit status {process.returncode}" if process.wait(limit) else "ok"
    except subprocess.TimeoutExpired:
        return "out of time; results and compiled kernels are kept, so run it again"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)  # with its compiling workers
            process.wait()


def install() -> bool:
    """Make the checkout importable, and leave Python's own folders, which may be read-only."""
    probe = [sys.executable, "-c", "import carnet.kernels"]
    if not subprocess.run(probe, cwd=ROOT, capture_output=True).returncode:
        return True
    paths = [str(SITE), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if not (hook := SITE / "sitecustomize.py").exists():
        if run(f"{INSTALL} --upgrade --target {shlex.quote(str(SITE))}") != "ok":
            return False
        # An editable install is a .pth file, which Python reads only in a site folder.
        hook.write_text("import os, site\nsite.addsitedir(os.path.dirname(__file__))\n")
    return True


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="any of the list, or all")
    chosen = parser.parse_args(argv).parts
    chosen = list(PARTS) if chosen == ["all"] else chosen
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}; choose among {', '.join(PARTS)}")
    if not chosen:
        print(*(f"{name:22} {command}" for name, command in PARTS.items()), sep="\n")
        return 0
    if not install():
        return 1
    endings = []
    for name in chosen:
        start = time.monotonic()
        endings.append((name, run(PARTS[name]), time.monotonic() - start))
    print(*(f"{name:22} {took:4.0f} s  {ending}" for name, ending, took in endings), sep="\n")
    return int(any(ending != "ok" for _, ending, _ in endings))


if __name__ == "__main__":
    sys.exit(main())
