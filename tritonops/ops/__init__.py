"""Per family: argument checks, geometry, the primitives and their gradient rules."""
