"""Mending the pieces of predicted masks, by steps that are learnt on a run's cross-validation."""
