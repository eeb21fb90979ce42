"""The processes that run calls, and the front's means of starting and reaching them.

In the front: `launcher` starts a worker, `handle` stands for it, and `queues` chooses its next job.
Between the two go the `messages`.
In a worker: `main` answers the messages, `jobs` runs calls within their `memory`, and `state` moves writes.
"""
