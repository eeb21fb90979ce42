"""A directory of numbered saves: their order, their journal and their retention."""
