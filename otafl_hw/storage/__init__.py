"""Files: the YAML that users write, and the folders that we write."""
