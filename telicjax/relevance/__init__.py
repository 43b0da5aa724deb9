"""Relevant information: policy evaluation, the Lagrangian and its solvers."""
