"""From words with boxes to text in reading order, with rows, columns and tables."""
