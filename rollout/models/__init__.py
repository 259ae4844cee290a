"""What a model is: its config, where it came from, and its layers wired from ops."""
