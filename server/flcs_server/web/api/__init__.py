"""The JSON API. A route's summary and docstring are its documentation, at /api."""
