name: gpu

# Started by hand, since it needs runners of one's own and must not run strangers' code.
on:
  workflow_dispatch:
    inputs:
      runners:
        description: A label for each kind of self-hosted runner, as a JSON list
        default: '["gpu"]'

permissions:
  contents: read

jobs:
  gpu:
    name: ${{ matrix.task }} on ${{ matrix.runner }}
    runs-on: [self-hosted, linux, "${{ matrix.runner }}"]
    timeout-minutes: 45
    strategy:
      fail-fast: false
      # The tests read the device's free memory, so two runners of one host would disturb each other.
      max-parallel: 1
      matrix:
        runner: ${{ fromJSON(inputs.runners) }}
        task:
          - ci --require-gpu
          - soak --cuda --seconds 180
    steps:
      - uses: actions/checkout@v4
      - run: nvidia-smi
      - run: cargo xtask ${{ matrix.task }}
