"""Faust, Kafka, Redis, HTTP and metrics."""
