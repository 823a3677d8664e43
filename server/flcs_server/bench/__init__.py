"""flcs beside the standard codecs, in bytes at equal quality.

`clip` loads the frames. `stills`, `video` and `ours` put each codec behind `codec.Codec`. `sweep` picks
settings, `measure` scores one, and `run` gathers the curves as `results`, from which `compare`, `table`,
`plots` and `crops` report.
"""
