"""Talking to Kafka and Redis, whatever about."""
