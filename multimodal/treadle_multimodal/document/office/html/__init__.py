"""HTML as the text, tables and pictures that a browser would show."""
