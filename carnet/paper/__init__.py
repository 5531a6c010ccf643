"""The paper's benchmark: its datasets, settings and protocol, and a record of finished runs."""
