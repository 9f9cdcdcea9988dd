"""Reading users' YAML files, and writing and reading the folders of runs and studies."""
