"""The ways in which formats write a call's arguments. Each can read, write and constrain them."""
