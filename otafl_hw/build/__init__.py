"""From a config to the objects of an experiment: its parts, its data, its task and its backend."""
