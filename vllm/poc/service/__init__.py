"""PoC in the API server. Start reading at `routes`.

A route hands its request to the `node`. That starts a round, which mines until it is
stopped (`rounds`), or a job, which is one `/generate` call (`generate_queue`, `jobs`).
Both send their nonces to the engine through the `manager`, and `callbacks` delivers the
results. `selfcheck` chooses the path that they take, at start-up and under `watch`.
"""
