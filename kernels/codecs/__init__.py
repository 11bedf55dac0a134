"""Storage codecs: how the float32 or float64 values that a kernel works on lie in memory."""
