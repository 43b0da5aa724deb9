"""Measures of observed behavior that need no model."""
