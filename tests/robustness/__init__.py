"""What must hold whatever a user does: no crash, no half-done step, no leak. All on the CPU."""
