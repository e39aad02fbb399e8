"""Loads media and prepares it for a model. Uses numpy, never torch."""
