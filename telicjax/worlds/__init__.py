"""Environments, grid worlds, task families and episodes."""
