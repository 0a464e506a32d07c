//! Gives the library the driver's name, and makes it depend on the real driver under another.

use std::env::var_os;
use std::path::PathBuf;
use std::process::Command;

/// `vramp run` links the real driver under this name, beside the library.
const REAL_DRIVER: &str = "libvramp-real-driver.so";

fn main() -> std::io::Result<()> {
    let variable = |name| var_os(name).expect("cargo sets it");
    // The linker records a dependency only by the name of a library that it is given.
    let folder = PathBuf::from(variable("OUT_DIR"));
    let (source, empty) = (folder.join("empty.rs"), folder.join(REAL_DRIVER));
    std::fs::write(&source, "")?;
    let mut compile = Command::new(variable("RUSTC"));
    compile.args(["--crate-type=cdylib", &format!("-Clink-arg=-Wl,-soname,{REAL_DRIVER}")]);
    compile.arg("--target").arg(variable("TARGET")).arg(source).arg("-o").arg(&empty);
    assert!(compile.status()?.success(), "an empty library does not build");

    let flags = "-Wl,-soname,libcuda.so.1,-rpath,$ORIGIN,-Bsymbolic,-z,nodelete,--no-as-needed";
    println!("cargo::rustc-cdylib-link-arg={flags}");
    println!("cargo::rustc-cdylib-link-arg={}", empty.display());
    println!("cargo::rustc-env=REAL_DRIVER={REAL_DRIVER}");
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}
