"""Token generation: jobs, the engine that batches them, the prefix cache, and speculative decoding."""
