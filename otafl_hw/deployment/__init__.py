"""`otafl deploy`: from an experiment to a folder for each host of its lab."""
