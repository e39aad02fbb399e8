"""Speculative decoding: draft a choice's next tokens, so that one forward pass verifies several."""
