"""A page for picking point pairs by clicking."""
