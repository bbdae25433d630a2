"""Token generation: jobs, the engine that batches them, reuse of their caches, and speculation."""
