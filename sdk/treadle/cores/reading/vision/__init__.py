"""A vision model as a reader of pages."""
