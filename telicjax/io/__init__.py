"""Files to and from plain arrays and tables."""
