"""Where a tensor's bytes lie, and how a read of them is planned, run and checksummed."""
