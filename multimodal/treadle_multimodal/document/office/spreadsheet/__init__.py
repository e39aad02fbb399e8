"""What spreadsheet formats share, and the binary xls format."""
