"""The parts of the server on Ray Serve: a front, replicas, and the store that they share."""
