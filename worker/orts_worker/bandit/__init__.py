"""Policies, allocation and diagnostics."""
