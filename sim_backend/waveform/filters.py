"""Fractional delays, and filters that change while they run.

A filter is given at knots, `block` outputs apart, and is linear in between:
taps is [knots, outputs, inputs, lags], with one knot if it is fixed, and
y[o, n] = sum over i and l of taps(n)[o, i, l] x[i, n + lags - 1 - l].
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft
from scipy.special import i0

from phy.settings import Ofdm

KAISER_BETA = 6.5
TURN_PER_BLOCK_RAD = 0.05
"""A chord across this arc misses it by -70 dB at most."""
REFERENCE_VALUES = 2**19


def half_width(ofdm: Ofdm) -> int:
    """Samples on each side of the interpolator that keep it accurate over the used band."""
    guard = 1 - (int(ofdm.tones) + ofdm.dc_tones) / ofdm.fft_size
    return max(12, math.ceil(2.2 / max(guard, 1 / 64)))


def interpolator(offsets: np.ndarray, width: int) -> np.ndarray:
    """A Kaiser-windowed sinc at `offsets` samples from its peak."""
    inside = 1 - (offsets / width) ** 2
    window = i0(KAISER_BETA * np.sqrt(inside.clip(0))) / i0(KAISER_BETA) * (inside > 0)
    return (np.sinc(offsets) * window).astype(np.float32)


def block_length(lags: int, turn_rad: float) -> int:
    """Outputs between knots, for a response that turns by up to `turn_rad` a sample."""
    longest = max(512, 1 << (4 * lags).bit_length()) - lags + 1
    return longest if turn_rad * longest < TURN_PER_BLOCK_RAD else max(1, int(TURN_PER_BLOCK_RAD / turn_rad))


def overlap_save(samples: np.ndarray, taps: np.ndarray, block: int) -> np.ndarray:
    """samples: [inputs, blocks * block + lags - 1]. Returns [outputs, blocks * block]."""
    lags = taps.shape[-1]
    size = fft.next_fast_len(block + lags - 1)
    spectra = fft.fft(sliding_window_view(samples, block + lags - 1, axis=1)[:, ::block], size)
    responses = fft.fft(taps.transpose(2, 1, 0, 3), size)

    def filtered(responses: np.ndarray) -> np.ndarray:
        total = responses[0] * spectra[0]
        for response, spectrum in zip(responses[1:], spectra[1:], strict=True):
            total += response * spectrum
        return fft.ifft(total, overwrite_x=True)[..., lags - 1 : lags - 1 + block]

    if len(taps) == 1:
        return filtered(responses).reshape(taps.shape[1], -1)
    ramp = np.arange(block, dtype=np.float32) / block
    output = filtered(responses[:, :, :-1]) + ramp * filtered(np.diff(responses, axis=2))
    return output.reshape(taps.shape[1], -1)


def with_sionna(samples: np.ndarray, taps: np.ndarray, block: int) -> np.ndarray:
    """The same as `overlap_save`, by Sionna's ApplyTimeChannel with a response for every sample."""
    import torch  # seconds to import, and only this path needs them

    from sim_backend.seeding import channel

    lags, pieces = taps.shape[-1], []
    count, step = samples.shape[1] - lags + 1, max(lags, REFERENCE_VALUES // taps[0].size)
    for first in range(0, count, step):
        piece = samples[:, first : first + step + lags - 1]
        place = (first + 1 - lags + np.arange(piece.shape[1] + lags - 1)) / block
        knot = place.astype(int).clip(0, len(taps) - 1)
        share = (place - knot).astype(np.float32)[:, None, None, None]
        response = taps[knot] + share * (taps[(knot + 1).clip(max=len(taps) - 1)] - taps[knot])
        apply = channel.ApplyTimeChannel(piece.shape[1], lags, precision="single", device="cpu")
        h_time = torch.from_numpy(response).permute(1, 2, 0, 3)[None, None, :, None]
        output = apply(torch.from_numpy(piece)[None, None], h_time)[0, 0].numpy()
        pieces.append(output[:, lags - 1 : piece.shape[1]])
    return np.concatenate(pieces, axis=1)
