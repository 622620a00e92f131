"""In each worker: the saved base, and how noise and commits reach the parameters."""
