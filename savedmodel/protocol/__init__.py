"""What the service and its clients say to each other. There is no I/O here."""
