"""flcs beside the standard codecs, in bytes at equal quality.

`codec` loads the frames and has the still-image codecs. `video` and `ours` put the others behind its `Codec`.
`sweep` picks and scores settings, `run` gathers the curves, and `compare`, `report` and `contact_sheet` show
what they mean.
"""
