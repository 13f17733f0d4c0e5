"""What a deployment keeps in Kafka and Redis, and the commands' way to it."""
