"""What the text protocols share: reading fields, kinds of tool, blocks of output, and tokens."""
