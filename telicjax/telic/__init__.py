"""Telic states and goals, and the methods on them."""
