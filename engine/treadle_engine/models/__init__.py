"""Models as specs over one decoder, and the towers that turn media into embeddings."""
