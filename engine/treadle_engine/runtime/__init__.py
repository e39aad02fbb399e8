"""What all kinds of model share: the base of their engines, the compute thread, and the sizing of memory."""
