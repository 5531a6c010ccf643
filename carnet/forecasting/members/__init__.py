"""The networks that turn windows into quantiles, and the evidence that they weigh."""
