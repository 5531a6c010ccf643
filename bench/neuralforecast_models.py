"""Compare CARNet's time and error with those of SOFTS and iTransformer, inside neuralforecast.

    python -m bench.neuralforecast_models [FILE] [--steps N] [--seeds N]

All three get the same sizes, loss, steps and windows, and nothing is tuned. The first 70% of rows
train and set each channel's scale, and every window of the last 20% is scored. Times include
neuralforecast's own handling of the data. FILE is ETTh1 unless it is given.
Rows go to bench/results/neuralforecast.csv.
"""

import logging
import time
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import typer
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MSE
from neuralforecast.models import SOFTS, iTransformer

from bench.forecaster import etth1
from bench.speed.results import FOLDER, Result, Results
from carnet import read_series
from carnet.integrations.neuralforecast import CARNet, add_phase
from carnet.training.devices import pick_device


def contenders(cycle: int, width: int, **shared: Any) -> list[Any]:
    shared |= {"d_ff": 2 * width, "loss": MSE(), "windows_batch_size": 32, "learning_rate": 1e-3}
    shared |= {"inference_windows_batch_size": 256, "devices": 1, "logger": False}
    shared |= {"enable_progress_bar": False, "enable_model_summary": False}
    return [
        CARNet(cycle=cycle, d_model=width, d_core=width, layers=1, **shared),
        SOFTS(hidden_size=width, d_core=width, e_layers=1, **shared),
        iTransformer(hidden_size=width, e_layers=1, **shared),
    ]


def measure(model: Any, df: pd.DataFrame, training: int, test: int) -> dict[str, float]:
    """Train on the first `training` steps of `df`, and forecast each window of the last `test`."""
    nf = NeuralForecast([model], freq=1)
    started = time.perf_counter()
    nf.fit(df[df["ds"] < df["ds"].min() + training])
    fitted = time.perf_counter()
    windows = nf.cross_validation(df, n_windows=None, test_size=test, use_fitted=True)
    done = time.perf_counter()
    errors = windows[repr(model)] - windows["y"]
    return {
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "fit s": fitted - started,
        "forecast s": done - fitted,
        "standardised MSE": errors.pow(2).mean(),
        "standardised MAE": errors.abs().mean(),
    }


def main(
    file: Annotated[Path | None, typer.Argument(help="A file with no gaps.")] = None,
    cycle: int = 24,
    lookback: int = 96,
    horizon: int = 96,
    width: int = 256,
    steps: int = 400,
    seeds: int = 3,
    device: str = "auto",
    out: Path = FOLDER / "neuralforecast.csv",
) -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    file = file or etth1()
    wide = read_series(file).reset_index(drop=True)
    training, test = int(0.7 * len(wide)), int(0.2 * len(wide))
    wide = (wide - wide[:training].mean()) / wide[:training].std(ddof=0)
    long = wide.reset_index(names="ds").melt("ds", var_name="unique_id", value_name="y")
    df = add_phase(long, cycle)

    where = pick_device(device)
    results = Results(out, where)
    results.context["neuralforecast"] = version("neuralforecast")
    shape = f"{file.name.split('.')[0]} T={lookback} H={horizon} d={width} steps={steps}"
    shared = {"h": horizon, "input_size": lookback, "n_series": wide.shape[1]}
    for model in contenders(cycle, width, **shared, max_steps=2, accelerator=where.type):
        measure(model, df, training, horizon)  # so that none pays for first use
    for seed in range(1, seeds + 1):
        run: dict[str, Any] = {"max_steps": steps, "random_seed": seed, "accelerator": where.type}
        for model in contenders(cycle, width, **shared, **run):
            for metric, value in measure(model, df, training, test).items():
                results.add(f"seed {seed}", shape, Result(repr(model), metric, value))


if __name__ == "__main__":
    typer.run(main)
