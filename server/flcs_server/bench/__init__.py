"""flcs beside the standard codecs, in bytes at equal quality.

`clip` loads the frames. `stills`, `video` and `ours` put each codec behind `codec.Codec`. `sweep` picks and
scores settings, `run` gathers the curves, and `compare`, `report` and `contact_sheet` show what they mean.
"""
