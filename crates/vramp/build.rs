//! Gets the two things that the command carries inside it: plotly.js, and the library of `vramp run`.

use std::env::var;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Embeds the library in a debug build too. Such a build otherwise takes the one that cargo has built beside it.
const EMBED: &str = "VRAMP_EMBED_STAND_IN";

fn main() -> Result<(), Box<dyn Error>> {
    let folder = PathBuf::from(var("OUT_DIR")?);
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed={EMBED}");
    std::fs::write(folder.join("plotly.html"), plotly_script())?;
    let embeds = var("PROFILE")? == "release" || var(EMBED).is_ok();
    let library = if embeds { std::fs::read(build_stand_in(&folder)?)? } else { Vec::new() };
    Ok(std::fs::write(folder.join("stand-in.so"), library)?)
}

/// The report does not need that crate's Rust interface.
fn plotly_script() -> String {
    let elements = plotly::Plot::offline_js_sources();
    // The other element is MathJax.
    let element = elements.split_inclusive("</script>").find(|it| it.contains("plotly.js v"));
    element.expect("the crate has plotly.js").trim().into()
}

/// `cargo install` installs only programs, and stable cargo cannot hand one crate the library of another.
fn build_stand_in(folder: &Path) -> Result<PathBuf, Box<dyn Error>> {
    let (own, target, profile) = (var("CARGO_MANIFEST_DIR")?, var("TARGET")?, var("PROFILE")?);
    let names = ["vramp-stand-in".into(), format!("vramp-stand-in-{}", var("CARGO_PKG_VERSION")?)];
    let source = names.map(|name: String| Path::new(&own).with_file_name(name));
    let source = source
        .iter()
        .find(|it| it.exists())
        .ok_or("the crate vramp-stand-in is not beside this one")?;

    let mut cargo = Command::new(var("CARGO")?);
    cargo.current_dir(source).args(["build", "--quiet", "--lib", "--target", &target]);
    cargo.args((profile == "release").then_some("--release")).arg("--target-dir").arg(folder);
    if !cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").status()?.success() {
        return Err("the crate vramp-stand-in does not build".into());
    }
    let library = folder.join(target).join(profile).join("libvramp_stand_in.so");
    // This is a rule as `make` has them, with a backslash before each space in a name.
    let rule = std::fs::read_to_string(library.with_extension("d"))?.replace("\\ ", "\0");
    for file in rule.split_whitespace().skip(1) {
        println!("cargo::rerun-if-changed={}", file.replace('\0', " "));
    }
    Ok(library)
}
