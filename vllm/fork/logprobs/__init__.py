"""Replies with logprobs, of any length, that never hold the API server.

Upstream makes several Python objects for each logprob, and all of a reply's at once.
Here they stay in arrays (`rows`) while upstream builds the reply around a stand-in
(a module for each route). On the way out, upstream's own code writes them a few
positions at a time, in the stand-in's place (`deferred`).
"""
