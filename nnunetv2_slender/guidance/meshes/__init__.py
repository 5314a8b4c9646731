"""From a segmentation to closed surfaces, and their files."""
