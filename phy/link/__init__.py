"""Carries a round's sums and broadcasts over a `Phy`: segmentation, retries, reassembly and error figures."""
