"""Media in a prompt: the rows that are embeddings, and the cache of those embeddings."""
