"""Replay, simulate and report, with no servers."""
