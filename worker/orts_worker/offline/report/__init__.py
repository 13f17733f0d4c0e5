"""One self-contained HTML page about experiments, for an analyst."""
