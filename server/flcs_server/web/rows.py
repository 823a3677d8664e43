"""The store's rows in JSON."""

from typing import Any, get_type_hints

from pydantic import PlainSerializer, create_model


def as_object(row: type) -> PlainSerializer:
    """An annotation for a NamedTuple, which would otherwise be written and documented as an array."""
    fields: dict[str, Any] = {name: (kind, ...) for name, kind in get_type_hints(row).items()}
    model = create_model(row.__name__, __doc__=row.__doc__, **fields)
    return PlainSerializer(lambda value: model(**value._asdict()), return_type=model)
