"""The part of a model that one rank holds, and how ranks exchange activations."""
