"""Memory and threads of the devices that Paddle runs on."""
