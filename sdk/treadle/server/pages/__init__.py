"""The pages that a browser is served."""
