"""Seeded weight perturbation. The weights are always a saved base plus a list of terms.

`state` describes them. `service` switches them from the API server, and `weights` does
the work in each worker, with `kernels`. `members` add low-rank noise for each request
instead, and touch no weight.
"""
