"""safetensors: the length of a JSON header, the header, and then the tensors' bytes without gaps."""
