"""The multipath channel models, shared by the frequency-domain and the time-domain simulator."""
