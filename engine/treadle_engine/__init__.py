"""The inference engine: token ids in, token events out. Importing this package loads nothing heavy."""
