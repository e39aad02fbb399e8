"""Pictures: their headers and their pixels."""
