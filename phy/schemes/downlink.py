"""What a downlink is, and the built-in ones."""


class Downlink:
    """Carries the model to the clients."""

    sounds = False
    """It uses transmit CSI."""
    steers = False
    """It takes its beams from `beams.design`, and can follow a joint design."""
    exact = False
    """Every client gets the model itself, and nothing goes on air."""


class IdealDownlink(Downlink):
    exact = True


class Multicast(Downlink):
    sounds = steers = True
