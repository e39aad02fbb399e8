"""llguidance and xgrammar behind one interface, which gives the tokens that may come next."""
