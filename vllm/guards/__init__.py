"""No request may take others down with it. Always on.

`admission` refuses what a worker cannot run, and `dead_ends` fails a running request
whose constraints leave no token. A request that stock vLLM serves keeps its tokens.
"""
