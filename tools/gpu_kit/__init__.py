"""`make gpu-kit`: the GPU check, packed for a machine with no network."""
