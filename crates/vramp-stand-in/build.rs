//! Gives the library the driver's name, and makes it depend on the real driver under another.

use std::env::var_os;
use std::path::PathBuf;
use std::process::Command;

/// `vramp run` links the real driver under this name, beside the library.
const REAL_DRIVER: &str = "libvramp-real-driver.so";

fn main() -> std::io::Result<()> {
    let flags = "-soname,libcuda.so.1,-rpath,$ORIGIN,--disable-new-dtags,-Bsymbolic,-z,nodelete";
    println!("cargo::rustc-cdylib-link-arg=-Wl,{flags},--no-as-needed");
    // The second is a link to the library itself. So the loader knows it by that name too, whatever the search path.
    for name in [REAL_DRIVER, "libcuda.so"] {
        println!("cargo::rustc-cdylib-link-arg={}", empty_library(name)?.display());
    }
    println!("cargo::rustc-env=REAL_DRIVER={REAL_DRIVER}");
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}

/// The linker records a dependency only by the name of a library that it is given.
fn empty_library(name: &str) -> std::io::Result<PathBuf> {
    let variable = |name| var_os(name).expect("cargo sets it");
    let folder = PathBuf::from(variable("OUT_DIR"));
    let (source, library) = (folder.join("empty.rs"), folder.join(name));
    std::fs::write(&source, "")?;
    let mut compile = Command::new(variable("RUSTC"));
    compile.args(["--crate-type=cdylib", &format!("-Clink-arg=-Wl,-soname,{name}")]);
    compile.arg("--target").arg(variable("TARGET")).arg(source).arg("-o").arg(&library);
    assert!(compile.status()?.success(), "an empty library does not build");
    Ok(library)
}
