"""Getting a file's bytes under a policy, and decoding them in a subprocess."""
