"""In the API server: the routes that change the weights, and the switch itself."""
