"""Searches over a policy family, and controllability."""
