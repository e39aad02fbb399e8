"""The sets of JSON values that a schema allows."""
