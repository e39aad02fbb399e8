"""Videos and animations, as chosen frames with their times."""

TIME_EPSILON = 1e-4  # seconds; times closer than this are the same
