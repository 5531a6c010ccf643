"""The `carnet` command. Commands import torch and pandas only when they run."""

import io
import sys
from collections.abc import Sequence

from carnet.cli.app import app
from carnet.errors import CarnetError

INTERRUPTED = 130  # the shell's status for Ctrl-C, which typer also exits with


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command, and turn what the user can mend into a sentence with no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app(arguments, prog_name="carnet")
    except SystemExit as stop:
        if stop.code == INTERRUPTED:
            print("Interrupted.", file=sys.stderr)
        raise
    except CarnetError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}." if error.filename else error
        sys.exit(f"error: {reason}")
    except (MemoryError, RuntimeError) as error:
        # torch reports a failed allocation as a RuntimeError, on the CPU with no type of its own.
        failures = ("out of memory", "can't allocate memory")
        if not isinstance(error, MemoryError) and not any(f in str(error) for f in failures):
            raise
        sys.exit("error: Ran out of memory. Use a smaller --batch-size, or fewer rows or channels.")
