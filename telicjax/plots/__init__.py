"""Functions that draw on a matplotlib Axes."""
