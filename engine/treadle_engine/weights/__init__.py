"""Reading checkpoints, quantizing their weights and caching the packed result."""
