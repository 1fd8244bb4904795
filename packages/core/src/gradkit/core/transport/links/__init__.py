"""Moving rows of bytes between the ranks of one group. No arithmetic happens here."""

from gradkit.core.transport.links import collective, peer, shared
from gradkit.core.transport.links.protocol import Link, Route

# The first that suits is used.
LINKS: list[type[Link]] = [shared.SharedLink, peer.PeerLink, collective.CollectiveLink]


def link_over(route: Route) -> Link:
    return next(kind for kind in LINKS if kind.suits(route))(route)
