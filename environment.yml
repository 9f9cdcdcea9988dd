# A radio host: UHD, GNU Radio, and the few packages that `otafl node` needs. No torch, no Sionna.
#   micromamba create -y -p ./.venv-radio -f environment.yml      (or: conda env create -p ... -f ...)
#   .venv-radio/bin/pip install --no-deps .
name: otafl-radio
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - uhd>=4.3
  - gnuradio-core>=3.10
  - gnuradio-uhd
  - gnuradio-zeromq
  - filelock
  - lazy-loader>=0.4
  - numpy
  - pydantic>=2.7
  - pyzmq
  - rich
  - ruamel.yaml>=0.18.6
  - typer>=0.15
  - typing_extensions>=4.6
  - pip
  - pytest
  - pyyaml  # the tests read GNU Radio's block files
