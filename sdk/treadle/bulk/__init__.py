"""`map`: many inputs, in order, with a checkpoint."""
