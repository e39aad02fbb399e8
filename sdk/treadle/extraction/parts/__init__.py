"""Reads a long document in parts, and merges their answers into one."""
