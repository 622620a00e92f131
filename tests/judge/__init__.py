"""The judge: a small model of the network, which pays and punishes real servers.

`rules` holds the network's arithmetic. `api_node` runs a round and its validation,
`gateway` sends chat and replays it, and `epoch` drives both. They write what they find
in a `Ledger`. None of them imports the product, so a mistake in it cannot hide here.
"""
