"""What a request to a text encoder-decoder needs beyond one to a decoder."""
