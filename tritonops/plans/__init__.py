"""Plan builders: from shapes and strides to tiles, specs and launches. They touch no data."""
