"""PoC in the API server: routes → node → rounds, queue, callbacks → manager."""
