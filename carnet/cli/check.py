"""`carnet check`: what will run on this machine, and whether it is right."""

from typing import Annotated

import typer

TRITON_OPERATIONS = (
    "cycle gather and embedding",
    "core aggregation",
    "redistribution, LayerNorm and FFN",
    "projection and loss",
    "weight gradients and Adam",
)


def check(
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:1 or mps.")] = "auto",
    quick: Annotated[
        bool, typer.Option("--quick", help="Only the precision that training uses here.")
    ] = False,
) -> None:
    """Show which implementation each operation uses, and check it against the reference."""
    import torch

    from carnet.errors import CarnetError
    from carnet.kernels import dispatch, pool
    from carnet.kernels.checking import selfcheck
    from carnet.training.devices import hardware, pick_device
    from carnet.training.diagnosis import obstacles, trials

    chosen = pick_device(device)
    print(f"device: {chosen}, {hardware(chosen)}, torch {torch.__version__}")
    choices = dict.fromkeys(TRITON_OPERATIONS, dispatch.implementation(chosen))
    for operation, (name, why) in (choices | {"pooling": pool.implementation(chosen)}).items():
        print(f"  {operation:<34} {'PyTorch twin' if name == 'twin' else name} ({why})")

    failed = False
    for trial in trials(chosen, quick):
        for name, faults_of in trial.checks().items():
            rows = trial.batch * trial.config.channels
            print(f"{name} in {trial.precision}, {rows:,} rows: ", end="", flush=True)
            try:
                with selfcheck.strict():
                    faults = "; ".join(faults_of())
            except CarnetError as error:
                faults = str(error)
            print(f"FAILED: {faults}" if faults else "ok")
            failed |= bool(faults)
    if failed:
        raise CarnetError(
            "The fused model disagrees with the reference here. Use --backend reference, and "
            "report the lines above."
        )
    if reasons := obstacles(chosen):
        raise CarnetError(
            f"This card should run the kernels, but slower twins stand in: {'; '.join(reasons)}."
        )
