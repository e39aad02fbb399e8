"""The layers that a decoder is built from."""
