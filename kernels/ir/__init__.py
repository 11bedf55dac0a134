"""The scalar IR: its nodes, the tracing that builds them, and the formulas written in it."""
