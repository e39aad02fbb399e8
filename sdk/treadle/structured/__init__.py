"""Structured output: a schema's grammar and instructions, validation and retries."""
