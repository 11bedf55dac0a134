"""Scenarios that every rank of a real gloo job runs. `test_torch_ranks.py` starts the jobs."""
