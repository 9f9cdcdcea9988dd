# An edge client's host: Python, and a build of torch without CUDA. `make install-client` adds the package to it.
name: otafl-client
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch-cpu>=2.9
  - pip
