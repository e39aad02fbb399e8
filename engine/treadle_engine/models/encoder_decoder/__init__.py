"""Text encoder-decoders, T5 and BART, and the layers that they share with Whisper's decoder."""
