//! Takes plotly.js out of its crate, whose Rust interface the report does not need.

use std::path::PathBuf;

fn main() -> std::io::Result<()> {
    let elements = plotly::Plot::offline_js_sources();
    // The other element is MathJax.
    let element = elements.split_inclusive("</script>").find(|it| it.contains("plotly.js v"));
    let folder = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    println!("cargo::rerun-if-changed=build.rs");
    std::fs::write(folder.join("plotly.html"), element.expect("the crate has plotly.js").trim())
}
