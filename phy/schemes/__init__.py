"""The built-in uplink schemes by name. Light to import, so that a config is checked without torch."""

SCHEMES = {
    "ideal": "phy.schemes.baselines:Ideal",
    "paper-mrc": "phy.schemes.mrc:PaperMrc",
    "mrc": "phy.schemes.mrc:Mrc",
    "local-mmse": "phy.schemes.mmse:LocalMmse",
    "mmse": "phy.schemes.mmse:Mmse",
    "aligned": "phy.schemes.aligned:Aligned",
    "truncated-inversion": "phy.schemes.baselines:TruncatedInversion",
    "digital": "phy.schemes.baselines:Digital",
}
TRANSMIT_CSI = ("aligned", "truncated-inversion")
COMBINERS = ("paper-mrc", "mrc", "local-mmse", "mmse")
"""Those that can receive whatever the clients sent."""
