"""Copies between the host and an accelerator. PyTorch is never imported: its tensor has loaded it."""
