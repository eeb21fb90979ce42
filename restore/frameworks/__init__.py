"""Results as PyTorch and JAX tensors. Each library is imported only when it is first asked for."""
