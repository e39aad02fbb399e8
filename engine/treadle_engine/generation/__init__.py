"""Text generation: a request's life in the engine, from its prompt's tokens to its last output."""
