"""From stored packets to images: `chains` unpacks, an `engine` reconstructs, and `gallery` keeps the results.

`worker` does so for pending frames and `reprocess` for old ones, both through `pipeline`.
"""
