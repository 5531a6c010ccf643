"""From a panel to the standardised windows that members read."""
