"""Trial tables and joint distributions, from delimited text."""
