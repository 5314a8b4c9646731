"""One reader for each family of files. They raise a `SlenderError` that continues "Cannot use FILE: "."""
