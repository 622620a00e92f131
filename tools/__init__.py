"""The build's helpers and the patch workflow. Nothing here is installed.

Start with `distribution`, which assembles the wheel from upstream's files (`upstream`),
our patches (`series`) and our own `vllm/`. `install` is `make install`, `patches`
edits the series, and `pins` keeps the list of upstream's names that we rely on.
"""
