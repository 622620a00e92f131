"""A population in one batch. A member is the served weights plus low-rank noise.

To the engine a member is a LoRA adapter, so upstream schedules it, keeps it apart in
the prefix cache and captures graphs for it. But nothing is loaded. In the API server,
`names` turns a model's name into an adapter request. In each worker, `manager` writes
every token's seed into one tensor, and `hooks` add that seed's noise in each linear
layer, as `experts` does in a mixture of experts.
"""
