"""Policies as equinox modules, and their rollouts."""
