"""The whole pipeline and its pages: `run`, `demo` and `report`."""
