"""Divides a file into its pages, or into the documents that it holds, so that each gets a record."""
