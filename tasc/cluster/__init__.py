"""Tasks that several nodes share through a store.

A stored task is a row, and a node loads only those in use. What a node wants changed is an intent.
Its store thread gathers intents into a turn, which is one transaction. If another writer has
changed one of the rows meanwhile, the store refuses the whole turn, and it is worked out again.

Each turn leaves its events in the store. Nothing takes effect on any node, the writer included,
until that node has read them in their order.
"""
