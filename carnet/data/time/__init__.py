"""Find the time in a table, and the regular steps that it lies on."""
