name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz

  wheel:
    # From the sdist, which shows that it is complete. The settings are in pyproject.toml.
    needs: sdist
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: sdist
      - if: runner.os == 'Linux'
        uses: mamba-org/setup-micromamba@v2
      - name: nvcc 12.9, the last to compile for Volta and for drivers of CUDA 12
        if: runner.os == 'Linux'
        run: micromamba create --yes --prefix /tmp/cuda --channel conda-forge cuda-nvcc=12.9
      - run: pipx run "cibuildwheel==3.*" --output-dir wheels ./*.tar.gz
      - name: Within PyPI's 100 MB
        run: test "$(wc -c < "$(ls wheels/*.whl)")" -lt 100000000
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: wheels/*.whl

  installed:
    # The same wheel under the oldest and the newest Python and torch, with no checkout.
    needs: wheel
    if: ${{ !cancelled() }} # one platform's failed build must not hide the others' results
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest]
        versions:
          - { python: "3.10", torch: "torch==2.4.*" }
          - { python: "3.x", torch: torch }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.versions.python }}
      - uses: actions/download-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
      - run: python -m pip install --no-cache-dir "${{ matrix.versions.torch }}" "$(ls ./*.whl)[examples]"
      - run: python -m torchsparse3d
      - run: |
          for example in segment detect complete; do
            python -m torchsparse3d $example --preset small --steps 2 --device cpu
          done

  publish:
    # PyPI must list this workflow and environment as the project's trusted publisher.
    if: startsWith(github.ref, 'refs/tags/v')
    needs: [sdist, wheel, installed]
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: The tag is the package's version
        run: ls "dist/torchsparse3d-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: pypa/gh-action-pypi-publish@release/v1
