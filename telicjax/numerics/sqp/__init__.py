"""Minimization under a few bounds."""
