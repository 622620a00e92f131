"""The checks of correctness that `make gpu-check` runs on a card, with `-m gpu`.

A *check* is a test. A *case* is the checks that share a process and a time limit, and
`cases` lists those. `plugin` records what each check finds, for the report.
"""
