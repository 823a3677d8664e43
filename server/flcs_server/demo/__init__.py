"""The whole system on one machine: `loopback` sends the frames of a drawn `tray` through it."""
