"""Configs, results folders and reports, which all studies share."""
