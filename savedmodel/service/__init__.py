"""The service: it watches models' directories, keeps their best versions in memory, and answers calls.

`server` runs the whole, and imports point down this list:

    transport   HTTP, gRPC and the socket that shares the weights
    versions    finds, loads, checks and frees versions
    inference   runs calls, in worker processes
    config      reads TensorFlow Serving's flags and config files
    processes   starts the front's children, and carries their messages

Unless a module says otherwise, its code runs on the front process's event loop and takes no locks.
"""
