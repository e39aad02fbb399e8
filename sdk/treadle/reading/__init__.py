"""`treadle.read`, and reading a file through a core. The readers themselves are in `treadle.cores.reading`."""
