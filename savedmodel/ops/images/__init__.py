"""Ops on images: decoding, resizing, warping, colours and boxes."""
