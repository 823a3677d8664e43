"""The whole system on one machine: `loopback` sends a `scene` through it, and `report` and `tour` show it."""
