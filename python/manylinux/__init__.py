"""The steps of `./run wheel` that follow compiling. build.sh runs them."""

PLATFORM = "manylinux_2_28_x86_64"
