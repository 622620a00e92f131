"""`make gpu-check`: does the engine work on this GPU, and how fast?

The command runs pytest once for each case of `tests/gpu/cases.py`, and writes a report.
The cases that are timings are here, and those of correctness are in `tests/gpu/`.
"""
