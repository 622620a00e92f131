"""In the API server: read a replay, plan it, and word its reply."""
