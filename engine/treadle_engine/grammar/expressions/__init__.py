"""Expressions over characters and tokens: the one form that every notation is brought to."""
