"""Policies, as equinox modules."""
