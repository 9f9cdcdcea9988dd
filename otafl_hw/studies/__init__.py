"""Studies: many runs from one file, carried out on Dask."""
