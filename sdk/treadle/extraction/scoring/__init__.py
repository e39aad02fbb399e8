"""Accuracy: records compared with their labels, field by field."""
