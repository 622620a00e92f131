"""A worker extension that measures what scoring a replay allocates on the device."""

import torch

from vllm.replay.engine import worker


class ReplayMemory:
    def watch_replays(self):
        score, self._peak = worker.score, 0

        def measured(*given):
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            results = score(*given)
            self._peak = max(self._peak, torch.cuda.max_memory_allocated() - before)
            return results

        worker.score = measured

    def replay_memory(self):
        set_aside = worker.profile(self.model_runner).nbytes
        return {"peak": self._peak, "set_aside": set_aside}
