"""Following the model through a video, or saying that it is lost."""
