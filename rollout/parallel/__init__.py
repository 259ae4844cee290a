"""Several ranks as one engine: how they find each other, keep step, and fail together."""
