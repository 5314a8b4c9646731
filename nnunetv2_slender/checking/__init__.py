"""`slender check`: the install, a dataset's labels and their resampling, and one step of training."""
