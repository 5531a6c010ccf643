"""The paper's benchmark: its datasets, settings and protocol, and a record of finished runs."""

from carnet.paper.torch_datasets import WindowDataset, standard_splits

__all__ = ["WindowDataset", "standard_splits"]
