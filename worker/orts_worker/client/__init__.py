"""Subscribe to allocations and assign units, in downstream services."""
