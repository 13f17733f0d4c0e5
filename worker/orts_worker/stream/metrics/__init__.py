"""Prometheus metrics. Each series comes from the one worker that owns its shard or partition."""
