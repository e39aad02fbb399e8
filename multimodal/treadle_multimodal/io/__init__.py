"""File contents, the policy that limits them, downloads, and running decoders in a subprocess."""
