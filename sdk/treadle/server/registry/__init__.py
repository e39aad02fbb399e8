"""The served models: which there are, which are loaded, and what clients have used of them."""
