"""Seeded weight perturbation. The weights are always a saved base plus a list of terms.

`state` has what users hold, terms and recipes, and `history` what an engine holds.
`switcher` takes the ranks from one history to another, and saves it in the `journal`.
`service` calls it from the API server, and `weights` does the work in each worker, with
`kernels`. `members` add low-rank noise for each request instead, and touch no weight.
"""
