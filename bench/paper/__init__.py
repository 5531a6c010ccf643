"""The paper's studies and baselines: `python -m bench.paper --help`."""
