"""`otafl node`: the process that owns one radio. It imports neither torch nor Sionna."""
