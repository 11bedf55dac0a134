"""The update rules, one to a file, with their variants for torch, and the 8-bit presets."""
