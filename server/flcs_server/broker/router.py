"""amqtt's broker, with routing whose cost does not grow with the fleet.

amqtt compares each message with every subscription, and each node has one. These overrides reach into its
private methods, which is why pyproject.toml holds it to one minor release.
"""

from amqtt.broker import Broker
from amqtt.session import Session

_REFUSED = 0x80


class Router(Broker):
    """Binds no port itself and admits every client: both are the gate's work."""

    def __init__(self) -> None:
        super().__init__(
            {
                "listeners": {"default": {"type": "external"}},
                "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
            }
        )
        self._wildcards: set[str] = set()

    def waiting(self, client_id: str) -> int:
        """How many of a client's messages have been read and not yet routed."""
        session, _ = self.sessions.get(client_id, (None, None))
        return 0 if session is None else session.delivered_message_queue.qsize()

    async def add_subscription(self, subscription: tuple[str, int], session: Session) -> int:
        """Grants QoS 0, so that passing a message on never waits for its receiver."""
        name, _ = subscription
        granted = await super().add_subscription((name, 0), session)
        if granted != _REFUSED and ("+" in name or "#" in name):
            self._wildcards = (self._wildcards & self.subscriptions.keys()) | {name}
        return granted

    async def _broadcast_message(
        self,
        session: Session | None,
        topic: str | None,
        data: bytes | bytearray | None,
        force_qos: object = None,
    ) -> None:
        assert topic is not None and data is not None  # only a will could lack them
        names = [topic, *(name for name in self._wildcards if self._matches(topic, name))]
        for receiver in [receiver for name in names for receiver, _ in self.subscriptions.get(name, ())]:
            if handler := self._get_handler(receiver):
                await handler.mqtt_publish(topic, data, 0, retain=False)

    async def retain_message(self, *_: object, **__: object) -> None:
        """Keeps nothing. amqtt would send it to clients that never subscribed."""

    async def _publish_retained_messages_for_subscription(self, *_: object, **__: object) -> None:
        """There are none, and amqtt asks once for every subscription at every login."""
