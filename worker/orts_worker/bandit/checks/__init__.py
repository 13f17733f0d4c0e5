"""Diagnostics, checks and rules: one statistic a module, each fed one batch of tallies at a time."""
