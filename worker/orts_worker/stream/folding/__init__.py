"""The second stage: from the shard log to checkpoints and messages."""
