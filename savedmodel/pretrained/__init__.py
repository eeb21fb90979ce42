"""`from_pretrained`: Transformers, Diffusers or PEFT builds the model, from tensors that we read.

The library is given a temporary folder with checked copies of the configs, and an empty placeholder for each
file of weights. Its reads of a placeholder are redirected to ours. Any that is not finds no weights, and
fails, so no unchecked byte can reach the model.
"""
