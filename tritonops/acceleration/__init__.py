"""Running an existing model on our ops."""
