"""The controller: many nodes, one time, one `Air`."""
