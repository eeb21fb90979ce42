"""HDF5 files, Keras's among them. h5py finds the datasets; contiguous ones are then read without it."""
