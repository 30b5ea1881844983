"""The C++ bridge to the cuDNN that torch loads: its source, its build, its calls and its limits."""
