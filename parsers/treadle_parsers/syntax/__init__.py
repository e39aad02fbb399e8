"""What formats and encodings are built from: templates, scanning, literals and grammar nodes."""
