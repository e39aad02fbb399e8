"""Checks a record's values, and says why a person should look at one."""
