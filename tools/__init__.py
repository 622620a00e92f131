"""The build's helpers and the patch workflow. Nothing here is installed."""
