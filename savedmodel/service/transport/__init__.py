"""The listeners: HTTP and the Unix socket."""
