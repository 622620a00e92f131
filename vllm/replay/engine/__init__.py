"""In the engine core and the workers: schedule a replay, and score its tokens."""
