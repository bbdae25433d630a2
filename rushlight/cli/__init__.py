"""The `rushlight` command."""
