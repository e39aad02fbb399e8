"""The work on each generated token: masking, sampling and turning it into text."""
