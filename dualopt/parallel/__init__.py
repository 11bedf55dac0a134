"""Data parallelism: ranks, the exchange of gradients, and the replicas that step together."""
