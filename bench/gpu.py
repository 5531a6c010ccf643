"""The checks and benchmarks that need a card, most valuable first, within 25 minutes.

With no part named, it does those of the plan that have not yet run on this code and card.
"""

import argparse
import csv
import hashlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
BUDGET = 25 * 60  # seconds, for the whole plan
GRACE = 5  # seconds in which an interrupted part may print what it has found
OK, CUT = "ok", "cut short"


class Part(NamedTuple):
    seconds: int  # its share of the budget. It may take twice that, at the cost of the last parts.
    command: str
    rehearsal: str  # the same without a card


def _speed(seconds: int, parts: str, options: str = "", rehearsed: str = "--shapes Tiny") -> Part:
    command = f"python -m bench.speed {parts} report --device {{device}} --out {{out}}"
    return Part(seconds, f"{command} {options}", f"{command} {rehearsed}")


def _sanitizer(seconds: int, tool: str) -> Part:
    # Without the caching allocator each tensor has its own bounds, and starts uninitialised.
    start = "env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1"
    ours = "--kernel-name regex=^_[a-z]|on_card" * (tool == "racecheck")
    start += f" --tool {tool} {ours}"
    once = _speed(seconds, "once")
    return once._replace(command=f"{start} {once.command}")  # the tool cannot start without a card


_CHECK = "python -m carnet check --device {device}"
_PARITY = "python -m pytest tests/test_parity.py -q --tb=short"
_SCALING = "python bench/scale_channels.py --device {device} --out {out}"
_TILES = "python -m bench.speed.tiles --device {device} --out {out}"
_KERNELS = "python -m pytest bench/kernels -q --benchmark-columns=median,iqr"
_TUNED = "--shapes ETTh1 ECL Traffic Weather Solar PEMS03 Wide8k"
_UNTUNED = "--shapes Widths Lookback336 Long720 Batch1 Batch256"
_ALL_THREE = "--shapes Tiny --contenders fused yardstick eager"

PLAN = {
    "check": Part(150, _CHECK, f"{_CHECK} --quick"),
    "parity": Part(210, f"{_PARITY} -n 12", f"{_PARITY} -k golden"),
    "ETTh1": _speed(60, "reproduce", rehearsed=""),
    "step": _speed(270, "step", _TUNED, _ALL_THREE),
    "scaling": Part(270, _SCALING, f"{_SCALING} --most 32 --contenders fused eager attention"),
    "tiles": Part(270, _TILES, f"{_TILES} projection --shapes Tiny"),
    "memcheck": _sanitizer(60, "memcheck"),
    "racecheck": _sanitizer(60, "racecheck"),
}
BY_NAME_ONLY = {
    "forward": _speed(240, "forward", _TUNED),
    "profile": _speed(60, "profile count", "--contenders fused"),
    "interfaces": _speed(270, "latency loop fit startup"),
    "score": _speed(270, "score"),
    "size": _speed(180, "huge-step huge-forward huge-parity huge-gradients"),
    "untuned": _speed(270, "step forward", _UNTUNED),
    "initcheck": _sanitizer(60, "initcheck"),
    "kernels": Part(120, _KERNELS, f"{_KERNELS} -k ETTh1 --benchmark-disable"),
}


class Ledger:
    """How each part ended, as a CSV. Only the rows of this code on this card count."""

    def __init__(self, path: Path, card: str) -> None:
        sources = (p for top in ("carnet", "kernels", "csrc") for p in (ROOT / top).rglob("*"))
        code = b"".join(
            p.read_bytes() for p in sorted(sources) if p.suffix in (".py", ".cu", ".cuh")
        )
        self.path, self.key = path, [card, hashlib.sha256(code).hexdigest()[:12]]
        self.endings: dict[str, str] = {}
        self.spent = 0.0
        if not path.exists():
            path.write_text("part,ending,seconds,card,code\n")
        for part, ending, seconds, *key in csv.reader(path.read_text().splitlines()):
            if key == self.key:
                self._note(part, ending, float(seconds))

    def add(self, part: str, ending: str, seconds: float) -> None:
        with self.path.open("a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerow(
                [part, ending, round(seconds), *self.key]
            )
        self._note(part, ending, seconds)

    def _note(self, part: str, ending: str, seconds: float) -> None:
        self.endings[part] = ending
        self.spent += seconds * (part in PLAN)


def run(command: str, limit: float, log: Path) -> str:
    """Run `command` with this Python, copy its output to `log`, and say how it ended."""
    words = [sys.executable if word == "python" else word for word in shlex.split(command)]

    def show(output: bytes) -> None:
        with log.open("ab") as file:
            file.write(output)
        sys.stdout.buffer.write(output)
        sys.stdout.buffer.flush()

    show(f"$ {command}\n".encode())
    process = subprocess.Popen(
        words,
        cwd=ROOT,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
        process_group=0,
    )

    def copy() -> None:
        while process.stdout and (output := process.stdout.read(4096)):
            show(output)

    (copier := Thread(target=copy)).start()
    try:
        return f"exit status {process.returncode}" if process.wait(limit) else OK
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        # pytest lists its failures when interrupted. The group also holds the compiling workers.
        for sent in (signal.SIGINT, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, sent)
                process.wait(GRACE)
        copier.join(GRACE)


def install(log: Path) -> bool:
    """Make the checkout importable, and leave Python's own folders, which may be read-only."""
    probe = [sys.executable, "-c", "import carnet.kernels"]
    if not subprocess.run(probe, cwd=ROOT, capture_output=True).returncode:
        return True
    site = ROOT / "build" / "site"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.getenv("PYTHONPATH")]))
    hook, library = site / "sitecustomize.py", ROOT / "kernels" / "libpool.abi3.so"
    newest = max(path.stat().st_mtime for path in (ROOT / "csrc").iterdir())
    if hook.exists() and library.exists() and library.stat().st_mtime > newest:
        return True
    pip = "python -m pip install --quiet --no-index --no-build-isolation --no-deps --upgrade"
    if run(f"{pip} --target {shlex.quote(str(site))} --editable .", 300, log) != OK:
        return False
    # An editable install is a .pth file, which Python reads only in a site folder.
    hook.write_text("import os, site\nsite.addsitedir(os.path.dirname(__file__))\n")
    return True


def card() -> str:
    """The first card's name, or "" if there is none. PyTorch would hold memory on it to say."""
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"]
    done = shutil.which(query[0]) and subprocess.run(query, capture_output=True, text=True)
    return done.stdout.strip() if done and not done.returncode else ""


def main(argv: Sequence[str] | None = None) -> int:
    started, parts = time.monotonic(), PLAN | BY_NAME_ONLY
    parser = argparse.ArgumentParser(description=__doc__)
    names = f"the plan: {', '.join(PLAN)}; by name only: {', '.join(BY_NAME_ONLY)}"
    parser.add_argument("parts", nargs="*", metavar="PART", help=names)
    parser.add_argument(
        "--minutes", type=float, default=float("inf"), help="the most for this call"
    )
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu", help="for all results")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at tiny sizes")
    options = parser.parse_args(argv)
    named = [] if options.parts == ["all"] else options.parts
    if unknown := set(named) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}; choose among {', '.join(parts)}")
    if not (hardware := "rehearsal" if options.rehearse else card()):
        parser.error("nvidia-smi finds no card; --rehearse tries each part on the CPU")
    (out := options.out.resolve()).mkdir(parents=True, exist_ok=True)
    ledger, log = Ledger(out / "gpu.csv", hardware), out / "gpu.log"
    if not install(log):
        return 1

    places = {"device": "cpu" if options.rehearse else "cuda", "out": shlex.quote(str(out))}
    pending = named or [name for name in PLAN if ledger.endings.get(name, CUT) == CUT]
    for index, name in enumerate(pending):
        part, begun = parts[name], time.monotonic()
        allowed = min(2 * part.seconds, float("inf") if named else BUDGET - ledger.spent)
        left = started + 60 * options.minutes - begun - 2 * GRACE
        if min(allowed, left) <= 0 or (index and left < min(part.seconds, allowed)):
            break
        command = (part.rehearsal if options.rehearse else part.command).format(**places)
        ending = run(command, min(allowed, left), log)
        cut = ending == "out of time" and left < allowed
        ledger.add(name, CUT if cut else ending, time.monotonic() - begun)

    endings = {name: ledger.endings.get(name, "not run") for name in named or PLAN}
    print("", *(f"{name:16} {ending}" for name, ending in endings.items()), sep="\n")
    print(f"{ledger.spent / 60:.1f} of {BUDGET // 60} minutes are spent. The results are in {out}.")
    return int(not set(endings.values()) <= {OK, CUT, "not run"})


if __name__ == "__main__":
    sys.exit(main())
