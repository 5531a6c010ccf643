"""Forecasts from many cutoffs, and what their errors teach: calibration and the baseline."""
