"""The options of `listen` that say where alerts and traits go."""

from pathlib import Path
from typing import Annotated

import typer

WebhookOption = Annotated[
    str | None, typer.Option(metavar="URL", envvar="FLCS_WEBHOOK", help="POST each alert here, as JSON.")
]
HomeAssistantOption = Annotated[
    bool, typer.Option("--home-assistant", help="Announce each node to Home Assistant over MQTT.")
]
PublishToOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Use this file's broker for alerts and Home Assistant.")
]
