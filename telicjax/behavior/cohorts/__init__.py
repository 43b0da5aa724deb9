"""Measures by subject, condition and period, with intervals and differences between groups."""
