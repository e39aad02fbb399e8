"""The precision to which frames' times are compared."""

TIME_EPSILON = 1e-4  # seconds; times closer than this are the same
