"""Speculative decoding: guess a choice's next tokens, so that one forward pass checks several."""
