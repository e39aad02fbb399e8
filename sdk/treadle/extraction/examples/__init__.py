"""The caller's worked examples: reading them, and choosing those that are shown before a document."""
