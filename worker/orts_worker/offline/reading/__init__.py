"""From users' files to one recording of events and counts."""
