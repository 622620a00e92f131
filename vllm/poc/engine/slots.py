"""What a worker keeps of each nonce, by the request slot that the runner gave it.

A nonce's parameters come once, with its first step, and again only after a preemption.
A slot is simply overwritten by its next nonce, so nothing is ever removed.
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from vllm.config.poc import MAX_K_DIM
from vllm.poc.tables import Seed
from vllm.v1.nonce import NonceParams

Upload = Callable[[np.ndarray], torch.Tensor]


class Slots:
    def __init__(
        self, num_slots: int, num_steps: int, num_gates: int, stage: int, upload: Upload
    ) -> None:
        self.upload = upload
        self._stage = stage
        self.nonces: dict[int, NonceParams] = {}
        self.seq_len = np.zeros(num_slots, np.int32)
        self.max_tokens = np.zeros(num_slots, np.int32)
        self.claimed = np.zeros((num_slots, num_steps), np.int8)
        """The prover's point for each step, or -1 for a miner."""
        num_seeds = Seed.REST + max(MAX_K_DIM - 1, num_gates)
        self.seeds = upload(np.zeros((num_slots, num_seeds), np.int64))
        self.margins = upload(np.zeros((num_slots, num_steps), np.float32))
        """Each step's margin collects here, since only a nonce's last step has an
        output. A preempted nonce starts again from position 0, so it rewrites all of
        its new slot.
        """

    def admit(self, arrivals: Mapping[int, NonceParams]) -> None:
        # The last column is the slot, so that one copy carries everything.
        table = np.zeros((len(arrivals), self.seeds.shape[1] + 1), np.int64)
        for row, (slot, nonce) in zip(table, arrivals.items(), strict=True):
            rest = np.array(nonce.rotation_seeds)
            if chain := nonce.chain:
                rest = np.frombuffer(chain.route_seeds[self._stage], np.uint32)
                self.max_tokens[slot] = chain.max_tokens
                points = np.frombuffer(chain.claimed, np.int8) if chain.claimed else -1
                self.claimed[slot, : chain.max_tokens + 1] = points
            self.nonces[slot], self.seq_len[slot] = nonce, nonce.seq_len
            row[Seed.BASE], row[Seed.TOKEN] = nonce.input_seeds[0], nonce.token_seed
            row[Seed.PICK], row[-1] = nonce.pick_seed, slot
            row[Seed.REST : Seed.REST + len(rest)] = rest
        uploaded = self.upload(table)
        self.seeds[uploaded[:, -1]] = uploaded[:, :-1]
