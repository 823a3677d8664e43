"""What a node would send, cost and draw on each kind of link, from the user's own frames.

`constants` holds what is not measured, and `links` turns it into prices and joules. `curve` picks frames as
far apart as a link would take them, and finds each codec's setting on those. `planner` works out what
follows, with a node's own budget where the link has one, and gives it as text or JSON.
"""
