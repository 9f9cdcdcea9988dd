"""Shipped presets and studies."""
