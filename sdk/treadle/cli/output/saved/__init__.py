"""Reads and corrects an output that has no journal, or that a person has edited."""
