"""Admission, pages and prefix sharing. NumPy only: it knows a backend's interface and no model."""
