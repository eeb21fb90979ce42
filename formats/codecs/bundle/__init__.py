"""TensorFlow's V2 checkpoint: a table `PREFIX.index` that points into shards `PREFIX.data-*`."""
