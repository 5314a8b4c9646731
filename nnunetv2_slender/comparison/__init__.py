"""From folders of predictions to a leaderboard. Nothing here imports torch."""
