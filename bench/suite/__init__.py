"""The forecaster on a folder of real tasks, beside its peers."""
