"""Documents as words with boxes, and as text laid out the way a person sees the page."""
