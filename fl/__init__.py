"""Federated learning: data, models, local training, algorithms, schedulers and codecs. It imports no radio code."""
