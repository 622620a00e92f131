"""PoC inside the engine core and the workers.

A nonce is an ordinary engine request whose prompt is placeholder tokens. Start with
`scheduler`, which gives nonces steps of their own, and then `worker`, which runs such a
step. `startup` checks the configuration before either exists.
"""
