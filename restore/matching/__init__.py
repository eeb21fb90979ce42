"""From a checkpoint to a model, in steps that each give a plain value.

with open_catalogue(source, options, subtree=subtree, rename=rename) as catalogue:
    restore = plan(match(catalogue, leaves, policy), options)
tensors = restore.start()
"""
