"""The built-in schemes by name. Light to import, so that a config is checked without torch."""

SCHEMES = {
    "ideal": "phy.schemes.baselines:Ideal",
    "paper-mrc": "phy.schemes.mrc:PaperMrc",
    "mrc": "phy.schemes.mrc:Mrc",
    "local-mmse": "phy.schemes.mmse:LocalMmse",
    "mmse": "phy.schemes.mmse:Mmse",
    "aligned": "phy.schemes.aligned:Aligned",
    "truncated-inversion": "phy.schemes.baselines:TruncatedInversion",
    "power-control": "phy.schemes.power_control:PowerControl",
    "fsk-vote": "phy.schemes.fsk_vote:FskVote",
    "digital": "phy.schemes.digital.scheme:Digital",
}
DOWNLINKS = {
    "ideal": "phy.schemes.downlink:IdealDownlink",
    "multicast": "phy.schemes.downlink:Multicast",
}
