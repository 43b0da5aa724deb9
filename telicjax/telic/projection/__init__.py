"""The information projection."""
