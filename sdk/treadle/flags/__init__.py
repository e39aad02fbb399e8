"""From a command line to settings. It lies below `cli` and `cluster`, as a Ray Serve config file holds flags too."""
