"""The routes, with a package or module for each protocol."""
