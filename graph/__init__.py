"""Programs, their recording, and the executor that runs them. This layer is internal."""

__all__: list[str] = []
