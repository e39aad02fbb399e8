"""What Treadle needs of the operating system: processes, threads, files and the environment."""
