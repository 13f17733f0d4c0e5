"""Adaptive experiments on your own Kafka."""
