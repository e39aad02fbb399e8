"""Reads a model's output in any format, as it arrives."""
