"""The first stage: from the event topics to the shard log."""
