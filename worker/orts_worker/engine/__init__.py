"""An experiment's life and the shard's fold, with no I/O and no clock."""
