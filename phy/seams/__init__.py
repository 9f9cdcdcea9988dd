"""The interfaces between the layers: `phy` carries bursts, `grid` frames of resource elements, and `air` samples."""
