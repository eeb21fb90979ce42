"""The rows that docs/performance.md shows: under each heading, a label and the start of its row's case."""

HEADLINES = {
    "A first token or prediction": {
        "`from_pretrained`, empty cache: speed over Transformers": "new process, empty cache",
        "`from_pretrained`, full cache: speed over Transformers": "new process, full cache",
        "1 GiB of experts through `load`: speed over Transformers": "experts through load: lead",
        "A SavedModel in a new process: speed over TensorFlow": "process start to first prediction",
    },
    "Restoring": {
        "1 GiB: time over a bare read": "large: time over bare",
        "The same, while the caller runs Python": "large, a busy caller",
        "A `.pt` file of 1 GiB: speed over `torch.load`": "1 GiB .pt",
        "First load with a `SHA256SUMS`: time over hashing it": "large, first load",
        "Later loads: time over our own safetensors": "large, later load",
        "A verified quarter of the rows: bytes read over its size": "a verified quarter",
    },
    "Saving": {
        "1 GiB, synced: time over safetensors": "saving large as a safetensors file",
        "1 GiB, synced: time over a bare write": "a synced save of large",
        "A bfloat16 delta: bytes for each changed element": "a delta of large in bfloat16",
    },
    "Two ranks and 512 MiB": {
        "A save's pause, over `dcp.async_save`'s": "2 ranks, a save's pause",
        "Saving 2,000 small tensors: speed over DCP": "2 ranks, saving 2,000",
        "Resuming FSDP2 and a new AdamW: speed over DCP": "2 ranks, resuming FSDP2",
        "The same, from rows to columns": "2 ranks, resuming that job",
        "Only refilling allocated tensors: speed over `dcp.load`": "2 ranks, refilling 512",
        "Only refilling, from rows to columns": "2 ranks, refilling their",
        "Resuming in JAX: speed over Orbax": "2 ranks, resuming 512 MiB in JAX",
    },
    "1 GiB in a bucket": {
        "Restoring: time over bare range requests": "1 GiB from MinIO with no delay:",
        "The same, while the caller runs Python": "1 GiB from MinIO with no delay,",
        "A hit in the host's cache: time over a local file": "a hit in the host's cache",
        "Saving: time over boto3's upload": "1 GiB saved to MinIO as safetensors",
    },
    "Serving": {
        "An LSTM at batch 32: time over TensorFlow": "a warm call, lstm at batch 32",
        "Decoding and resizing a JPEG: time over TensorFlow": "decode a 1024x768 JPEG",
        "`TextVectorization`: time over TensorFlow": "TextVectorization",
        "From a trainer's step to a worker's finished swap": "from a committed step",
    },
}
