"""Types and tensor utilities that every other layer uses. Nothing here imports another layer."""
