"""Whole training steps on a GPU, with the batch already there, in each library."""
