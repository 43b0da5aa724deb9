"""Grids of settings, run over devices and hosts."""
