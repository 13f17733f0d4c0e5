"""What a shard is told: the records of its log."""
