"""The backend made of Paddle ops."""
