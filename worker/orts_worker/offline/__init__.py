"""What `replay`, `send` and `simulate` do: events come from files or a model, and not from a live site."""
