"""The nonces that a round gets paid for: `python -m benchmarks.window --help`."""
