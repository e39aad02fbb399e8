"""Answers under a schema: its grammar, how the model is told of it, validation and retries."""
