"""Scaled dot-product attention and its gradient, by cuDNN or in tiles."""
