"""`slender demo`: from generated data to a report, through the real commands."""
