"""The `digital` uplink: quantised updates, billed at the Shannon rate of the channel that was sounded."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, get_args

import numpy as np
import torch

from phy.errors import InputError
from phy.schemes.base import Outcome, Scheme
from phy.schemes.digital.access import Demand, Slot, group_sizes, in_groups, on_subcarriers
from phy.schemes.digital.quantiser import EXACT_BITS, describe
from phy.schemes.digital.sounding import sound
from phy.schemes.transfer import Transfer
from phy.units import from_db

Access = Literal["best", "spatial", "subcarriers", "turns"]
CONTROL_BYTES = 12
"""The side channel's bytes for each client and piece: its message's length, and its assigned rate and power."""


class Digital(Scheme):
    """Clients send `bits` a value, at their Shannon rates less `gap_db`. The bits are assumed to arrive.

    `access` shares the channel: `spatial` has groups send at once, `subcarriers` gives each client its own, `turns`
    has one send at a time, and `best` takes the quickest for each piece. Only pilots go on air.
    """

    linear, averages, oracle, needs_mmse_csi = False, True, True, True

    def __init__(self, bits: int = EXACT_BITS, gap_db: float = 0.0, access: Access = "best") -> None:
        if not 1 <= bits <= EXACT_BITS or not 0 <= gap_db <= 100:
            raise InputError("uplink.options: bits should be 1 to 32, and gap_db 0 to 100")
        if access not in get_args(Access):
            raise InputError(f"uplink.options.access: {access!r} is none of {', '.join(get_args(Access))}")
        self.bits, self.gap_db, self.access = bits, gap_db, access

    def send(self, transfer: Transfer) -> Outcome:
        context = transfer.context
        if context.power.alpha:
            raise InputError("uplink.alpha: `digital` has no analog scale; set uplink.power_dbm")
        sounding = sound(transfer)
        mean, bits = np.zeros(2 * transfer.size), np.zeros(len(transfer.clients))
        for place, symbols in enumerate(transfer.symbols):
            values = torch.view_as_real(symbols).flatten().double().numpy(force=True)
            copy, bits[place] = describe(values, self.bits, context.rng)
            mean += transfer.weights[place] * copy
        schedules: list[Schedule] = []
        for band, missed in sounding.by_band(transfer):
            demand = Demand(bits, sounding.channel, missed, band.tones, from_db(self.gap_db))
            schedules += self._schedules(replace(transfer, context=replace(context, band=band)), demand)
        min(schedules, key=lambda each: each.symbols).bill()
        context.costs.side_channel_bytes += CONTROL_BYTES * len(bits)
        return Outcome(transfer.tensor(mean.view(complex)), transfer.weights)

    def _schedules(self, transfer: Transfer, demand: Demand) -> Iterator["Schedule"]:
        """The schedules that `access` allows. Taking turns never beats shared subcarriers, so `best` skips it."""
        if self.access == "turns":
            yield Schedule(transfer, in_groups(demand, 1))
        if self.access in ("subcarriers", "best"):
            yield Schedule(transfer, on_subcarriers(demand))
        if self.access in ("spatial", "best"):
            before = np.inf
            for size in group_sizes(len(demand.bits), transfer.antennas):
                yield (schedule := Schedule(transfer, in_groups(demand, size)))
                if size < transfer.antennas and schedule.symbols > before:
                    break
                before = schedule.symbols


@dataclass(frozen=True)
class Schedule:
    """The slots in which a piece's bits are sent, one after another."""

    transfer: Transfer
    slots: list[Slot]

    @cached_property
    def symbols(self) -> float:
        """The schedule's length in OFDM symbols, with the pilots that follow the sounding."""
        return sum(
            slot.symbols + self._piloting(slot).further_pilots(slot.symbols).symbols for slot in self.slots
        )

    def bill(self) -> None:
        """Add the schedule's airtime and energy to the round's costs."""
        context = self.transfer.context
        for slot in self.slots:
            senders = self.transfer.among(slot.members)
            senders.spend(slot.symbols, context.power.limit_mw * slot.power, slot.sending)
            pilots = self._piloting(slot).further_pilots(slot.symbols)
            # A client's pilots follow its data: its power, its time, and its subcarriers.
            energy = pilots.energy * float(slot.power @ slot.sending) / slot.symbols
            energy /= len(slot.members) if slot.overlap else 1
            context.charge(pilots.symbols, context.band.symbol_s * energy, pilots=True)

    def _piloting(self, slot: Slot) -> Transfer:
        """The clients whose pilots take time in a slot. Those on separate subcarriers take as long as one."""
        return self.transfer.among(slot.members if slot.overlap else slot.members[:1])
