"""Recursions over paths, policy evaluation and optimal values."""
