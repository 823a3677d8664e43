"""Print the greenness of each frame in a server's data folder, and count its images.

python examples/read_an_archive.py [DATA]
"""

import sys

import flcs

with flcs.Archive(*sys.argv[1:2]) as archive:
    for node in archive.nodes():
        for row in archive.traits(node, region=""):
            print(node, row["time"], row["gcc"])
        print(f"{node} has {sum(1 for _ in archive.frames(node))} frames")
