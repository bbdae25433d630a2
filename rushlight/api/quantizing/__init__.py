"""Writing a model as a smaller file."""
