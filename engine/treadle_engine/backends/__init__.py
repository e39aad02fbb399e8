"""The ops that models are made of, and their implementations."""
