"""Writable views of a version's shared memory."""

import os
from types import SimpleNamespace

import numpy as np

from restore.runtime.lending import Borrower
from savedmodel.client.memory import SharedMemory


def test_a_write_stays_private_and_hides_nothing_from_a_later_neighbour():
    with open(os.memfd_create("version"), "r+b", buffering=0) as server:
        server.truncate(20_000)
        memory = SharedMemory.of(SimpleNamespace(descriptors=[server.fileno()]), 0, is_filled=False)
        first, second = np.ndarray(64, np.uint8, memory), np.ndarray(19_000, np.uint8, memory, 64)
        views = Borrower()
        written = views.writable(first)
        written[:] = 1  # this copies the page that both begin in
        os.pwrite(server.fileno(), b"\7" * 19_000, 64)
        assert (views.writable(second) == 7).all() and written.all()
        assert not first.any() and not Borrower().writable(first).any()
