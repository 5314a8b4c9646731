"""Scoring files: reading predictions with their references, and the means over cases."""
