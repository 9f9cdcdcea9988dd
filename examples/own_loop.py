"""Federated least squares in your own loop, with the air doing the broadcast and the sum."""

import torch

import otafl_hw as ota

config = ota.load_config("demo", {"network.clients": 8, "downlink.scheme": "multicast"})
generator = torch.Generator().manual_seed(0)
truth = torch.randn(200, generator=generator)
features = torch.randn(8, 100, 200, generator=generator)  # [clients, samples, d]
labels = features @ truth

model = torch.zeros(200)
with ota.open_link(config) as link:
    for _ in range(30):
        copies = link.broadcast(model)  # [clients, d], each with its own noise
        residuals = torch.einsum("nsd,nd->ns", features, copies) - labels
        result = link.aggregate(-0.5 * torch.einsum("nsd,ns->nd", features, residuals) / 100)
        model += result.estimate

error = float((model - truth).norm() / truth.norm())
print(f"relative error {error:.3f}; the last uplink's NMSE was {result.metrics['uplink_nmse_db']:.1f} dB")
