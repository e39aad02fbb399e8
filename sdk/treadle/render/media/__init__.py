"""Media in a prompt: how each item is shown to a model, and where its placeholder tokens go."""
