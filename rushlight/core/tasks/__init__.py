"""What runs a model without generating: embedding and perplexity."""
