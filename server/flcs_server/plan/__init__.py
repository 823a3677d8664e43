"""What a node would send, cost and draw on each kind of link, from the user's own frames.

`constants` holds what is not measured, and `links` and `board` turn it into prices and joules. `clips` picks
frames as far apart as a link would take them, `curve` measures a codec on those, `setting` finds each codec's
setting, and `planner` works out what follows. `paced` runs a node's own budget. `report` prints the result.
"""
