"""From a prompt and its settings to a streamed reply."""
