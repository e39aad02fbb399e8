"""JSON Schema: read it, work out what it allows, and spell that as a grammar."""
