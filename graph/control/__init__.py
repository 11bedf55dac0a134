"""Branches and loops: how they run at once, how they are recorded, and how a program runs them."""
