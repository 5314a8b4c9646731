"""Pictures of images and their masks, for people to look at."""
