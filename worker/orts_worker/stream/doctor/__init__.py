"""Looks at a deployment from outside, and changes nothing in it."""
