"""Devices, dtypes, the scalar IR, its renderers and storage codecs. This layer is internal."""

__all__: list[str] = []
