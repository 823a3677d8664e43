"""The whole system on one machine: `loopback` sends frames through it, and `report` shows what came out."""
