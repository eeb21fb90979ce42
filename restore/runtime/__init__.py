"""Futures, and the threads behind them. Nothing here knows of files."""
