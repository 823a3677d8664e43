"""All that runs between the arrival of a message and its acknowledgement."""
