"""A failure as text, as JSON and as a page, with advice on what to try next."""
