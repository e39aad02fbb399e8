"""What all kinds of model share: the compute thread, and the sizing of memory."""
