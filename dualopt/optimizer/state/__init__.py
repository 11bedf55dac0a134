"""An optimizer's state: its layout, the store that owns it, and where it lies."""
