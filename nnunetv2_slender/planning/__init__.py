"""Settings, and the plans files that store them. Nothing here imports torch."""
