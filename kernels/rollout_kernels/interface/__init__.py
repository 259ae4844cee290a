"""What the engine and a backend know of each other. NumPy only."""
