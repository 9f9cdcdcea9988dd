"""The pulse that delays by a fraction of a sample, and the channel filter as Sionna applies it."""

import math

import numpy as np

from phy.settings import Ofdm
from sim_backend.waveform.kernels import PULSE_STEPS

KAISER_BETA = 6.1
UNIT_PULSE = np.linspace(1, 0, PULSE_STEPS + 1, dtype=np.float32)
"""For delays of whole samples."""
REFERENCE_VALUES = 2**19


def half_width(ofdm: Ofdm) -> int:
    """Samples on each side of the pulse's peak that keep it accurate over the used band."""
    guard = 1 - (2 * math.ceil(int(ofdm.tones) / 2) + ofdm.dc_tones - 1) / ofdm.fft_size
    return max(11, math.ceil(2 / max(guard, 1 / 64)))


def pulse(width: int) -> np.ndarray:
    """A Kaiser-windowed sinc from -width to width samples, with exact zeros at whole samples."""
    offsets = np.linspace(-width, width, 2 * width * PULSE_STEPS + 1)
    return (np.sinc(offsets) * np.kaiser(len(offsets), KAISER_BETA)).round(12).astype(np.float32)


def with_sionna(
    heard: np.ndarray, first: int, count: int, sent: np.ndarray, offset: int, taps: np.ndarray, block: int
) -> None:
    """`kernels.convolve` without a shift, by Sionna's ApplyTimeChannel with a response for every sample."""
    import torch  # seconds to import, and only this path needs them

    from sim_backend.seeding import channel

    lags = taps.shape[-1]
    step = max(lags, REFERENCE_VALUES // taps[0].size)
    for start in range(0, count, step):
        size = min(step, count - start)
        ticks = offset + np.arange(start - lags + 1, start + size)
        piece = sent.take(ticks, 2, mode="clip") * ((ticks >= 0) & (ticks < sent.shape[2]))
        place = np.arange(start - lags + 1, start + size + lags - 1) / block
        knot = place.astype(int).clip(0, len(taps) - 1)
        share = (place - knot).astype(np.float32)[:, None, None, None]
        response = taps[knot] + share * (taps[(knot + 1).clip(max=len(taps) - 1)] - taps[knot])
        apply = channel.ApplyTimeChannel(len(ticks), lags, precision="single", device="cpu")
        h_time = torch.from_numpy(response).permute(1, 2, 0, 3)[None, None, :, None]
        output = apply(torch.from_numpy(piece[:, 0] + 1j * piece[:, 1])[None, None], h_time)[0, 0]
        parts = torch.view_as_real(output[:, lags - 1 : len(ticks)]).transpose(1, 2)
        heard[..., first + start : first + start + size] += parts.numpy()
