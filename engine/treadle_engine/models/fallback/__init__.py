"""Runs an architecture that has no spec through transformers' own module, cache and processor."""
