"""Many runs from one file, on Dask."""
