"""The user's schema, as fields with kinds and roles."""
