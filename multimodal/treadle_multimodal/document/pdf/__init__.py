"""PDFs, through PDFium: the words that a person sees on each page, and its pixels."""
