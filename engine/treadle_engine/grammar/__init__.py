"""Grammars: from the tree of `treadle_types.grammar` to a `Constraint`."""
