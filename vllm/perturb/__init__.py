"""Seeded weight perturbation. The weights are always a saved base plus a list of terms.

In the API server, `routes` → `switcher`. In each worker, `loader` watches the
checkpoint load (`recorder`) and builds the model's `weights`, whose `layers` write
base plus noise with `kernels`. A `weight` takes low-rank terms and commits in `tiles`.
`members` add low-rank noise for each request instead, and touch no weight. The
kernels import nothing else of vLLM.
"""
