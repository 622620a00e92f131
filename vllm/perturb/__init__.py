"""Seeded weight perturbation. The weights are always a saved base plus a list of terms.

In the API server, `routes` → `switcher`. In each worker, `loader` watches the
checkpoint load (`recorder`) and builds the model's `weights`, whose `layers` write
base plus noise with `kernels`. The kernels import nothing else of vLLM.
"""
