"""From packets to images: a `pipeline` hands runs of frames to the `runner`s of a `pool`."""
