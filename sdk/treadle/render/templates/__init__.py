"""Chat templates: finding a checkpoint's own, and running each kind."""
