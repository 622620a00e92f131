"""Guards that keep one request from crashing the engine or harming other requests.

They are always on, and a request that stock vLLM serves gets the same tokens here.
Start with `admission`, which refuses what a worker cannot run. `dead_ends` fails a
running request whose constraints leave no token, `stale_nans` keeps NaN in the KV cache
from spreading, and `routes` holds the guards that need HTTP. `compiling` limits a
grammar's cost, `answers` checks what it produced, and `adapters` keeps loads apart.
"""
