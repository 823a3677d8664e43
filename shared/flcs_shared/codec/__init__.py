"""The codec. `encoder` turns images into frame bodies, and `unpack` turns bodies into measurements."""
