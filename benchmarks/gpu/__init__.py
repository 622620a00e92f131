"""`make gpu-check`: does the engine work on this GPU, and how fast?

A *case* is a process with a time limit, and it runs *checks* one after another. A check
is a generator of findings and figures. `cases` lists the cases, `runner` runs them,
`results` carries what they find, and `report` writes it down.
"""
