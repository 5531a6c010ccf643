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
) -> None:
    """Show which implementation each operation uses, and check it against the reference."""
    import torch

    from carnet.errors import CarnetError
    from carnet.kernels import dispatch, pool
    from carnet.model.config import CARNetConfig
    from carnet.model.parity import compare, random_batch, random_model
    from carnet.model.precision import compute_dtype
    from carnet.training.devices import hardware, pick_device

    chosen = pick_device(device)
    print(f"device: {chosen}, {hardware(chosen)}, torch {torch.__version__}")
    choices = dict.fromkeys(TRITON_OPERATIONS, dispatch.implementation(chosen))
    for operation, (name, why) in (choices | {"pooling": pool.implementation(chosen)}).items():
        print(f"  {operation:<34} {'PyTorch twin' if name == 'twin' else name} ({why})")

    failures = 0
    for dtype in dict.fromkeys([torch.float32, compute_dtype("auto", chosen)]):
        for mode, channels in [("training", 7), ("training", 67), ("evaluation", 67)]:
            config = CARNetConfig(channels, 48, 24, 24, 64, 32, 96, layers=2)
            x, phase = (t.to(chosen) for t in random_batch(config, 5))
            state = torch.tensor([1, 2], device=chosen) if mode == "training" else None
            gaps = compare(random_model(config).to(chosen), x, phase, dtype, state)
            wrong = [gap.name for gap in gaps if not gap.ok]
            failures += bool(wrong)
            verdict = f"FAILED: {', '.join(wrong)}" if wrong else f"{len(gaps)} tensors agree"
            name = str(dtype).removeprefix("torch.")
            print(f"parity in {name}, {mode}, {channels} channels: {verdict}")
    if failures:
        raise CarnetError(
            "The fused model disagrees with the reference here. Use --backend reference, and "
            "report the lines above."
        )
