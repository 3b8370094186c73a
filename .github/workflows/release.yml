# A tag such as v0.1.0 drafts a release with a binary and a wheel for each system.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu}
          - {runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu}
          - {runner: macos-15, target: aarch64-apple-darwin}
          - {runner: windows-2025, target: x86_64-pc-windows-msvc}
    runs-on: ${{ matrix.runner }}
    defaults:
      run:
        shell: bash
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          rust-toolchain: stable
          # Builds against glibc 2.28. A static musl binary could not load a Vulkan driver.
          manylinux: "2_28"
          args: --release --locked --out dist
      - name: Install the wheel, and run a model on two ranks
        run: |
          pip install --no-index dist/*.whl
          partita score --model tests/fixtures/tiny/granitemoe --ranks 2 --device cpu --token-ids 5,9,2
      - name: Pack the binary
        run: |
          name=partita-$TARGET
          mkdir "$name"
          python -m zipfile --extract dist/*.whl wheel
          install wheel/*.data/scripts/* "$name"
          cp -r README.md LICENSE-* cluster-configs packaging "$name"
          tar czf "dist/$name.tar.gz" "$name"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist

  release:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum partita-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --generate-notes partita-* SHA256SUMS
