"""PoC inside the engine core and the workers."""
