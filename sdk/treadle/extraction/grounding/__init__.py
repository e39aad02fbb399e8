"""Finds a model's answers in the document's text."""
