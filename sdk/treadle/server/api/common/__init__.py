"""What the text protocols share: request bodies, kinds of tool, blocks of output, and prompts."""
