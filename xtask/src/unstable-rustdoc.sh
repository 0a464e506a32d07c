#!/bin/sh
# Lets a stable rustdoc write JSON. Set for all of cargo, the variable would rerun build scripts,
# and so rebuild most dependencies, both here and in the next ordinary build.
RUSTC_BOOTSTRAP=1 exec rustdoc "$@"
