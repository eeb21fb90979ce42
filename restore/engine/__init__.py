"""Plans a restore's reads, runs them on worker threads, and delivers the bytes to a destination."""
