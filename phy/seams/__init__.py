"""The stack: `phy` carries bursts, `grid` frames of resource elements, and `air` samples."""
