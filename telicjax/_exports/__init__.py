"""Public names, by area."""
