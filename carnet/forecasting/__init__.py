"""From a frame of history to a forecast in its own units: see `Forecaster`."""
