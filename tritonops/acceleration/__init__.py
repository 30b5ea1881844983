"""Running torch's own calls on our kernels."""
