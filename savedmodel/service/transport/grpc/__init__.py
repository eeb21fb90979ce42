"""TensorFlow Serving's gRPC services.

The gRPC library holds the GIL while it copies a message, so it runs in a process of its own, the gateway.

In the front: `server` keeps a gateway running, `rpc` stands for one of its calls, and `services` answers.
Between the two goes the `handover`.
In the gateway: `gateway` listens, `arrivals` waits for requests, `relay` passes them on in `pieces`, and
`heap` makes large copies quick.
"""
