"""The part of the rule language that knows of a parameter's shape, and of the other parameters."""
