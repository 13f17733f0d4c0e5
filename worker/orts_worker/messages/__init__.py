"""What crosses a wire or a file."""
