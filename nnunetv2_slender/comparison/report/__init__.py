"""Showing scores: as tables and sentences, in text formats, and as one HTML page."""
