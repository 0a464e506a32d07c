//! Using the crates from outside the checkout, as packages and through a git URL.

mod refusals;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::LIBRARIES;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const FEATURES: [&[&str]; 3] = [&["cuda", "sim"], &["sim"], &["cuda"]];
const REAL: &str = "gpu_sys::Driver::cuda()?";
const SIMULATED: &str = "gpu_sys::sim::Simulator::with_config(
    gpu_sys::sim::Config::new().progress(gpu_sys::sim::Progress::Lag(0))).driver()";

/// A way to get the crates.
struct Source {
    /// What a dependency says in place of a version, if anything.
    key: String,
    /// Stands in for the registry, in which the packages are not.
    patches: String,
    install: Vec<String>,
}

pub fn run(checkout: &Shell) -> Result<()> {
    let (root, outside) = (checkout.current_dir(), checkout.create_temp_dir()?);
    let packages = pack(checkout, &outside.path().join("packages"))?;
    let repository = commit(checkout, &outside.path().join("repository"))?;
    let target = root.join("target/alone");
    // Cargo cannot tell that a packaged or git copy has changed, and would reuse an outdated build.
    cmd!(checkout, "cargo clean --quiet --workspace --target-dir {target}").run()?;
    let shell = Shell::new()?;
    shell.set_var("CARGO_TARGET_DIR", target);
    shell.set_var("CARGO_PROFILE_DEV_DEBUG", "0");
    shell.set_var("CARGO_PROFILE_DEV_OPT_LEVEL", "0");
    for (name, source) in [("from-packages", packages), ("from-git", repository)] {
        shell.change_dir(shell.create_dir(outside.path().join(name))?);
        create_projects(&shell, &root, &source)?;
        run_examples(&shell)?;
        if name == "from-packages" {
            refusals::check(&shell)?;
            run_server(&shell, &root)?;
        }
        let (install, trace) = (&source.install, root.join("samples/rmm_log.csv"));
        // A release build carries the library of `vramp run`. Among packages, its source is hardest to find.
        let embed = (name == "from-packages").then_some(("VRAMP_EMBED_STAND_IN", "1"));
        cargo(&shell, "install").args(["--debug", "--root=."]).args(install).envs(embed).run()?;
        cmd!(shell, "bin/vramp replay --backend sim {trace}").run()?;
    }
    Ok(())
}

/// Only the checkout pins cudarc's bindings. A user gets those that cudarc chooses.
fn cargo<'a>(shell: &'a Shell, subcommand: &str) -> Cmd<'a> {
    cmd!(shell, "cargo {subcommand} --quiet").env_remove("CUDARC_CUDA_VERSION")
}

fn pack(shell: &Shell, folder: &Path) -> Result<Source> {
    let left_out = ["xtask", "simulated-driver", "vramp-bench", "vramp-soak", "llm-server"]
        .map(|it| format!("--exclude={it}"));
    let flags = ["--quiet", "--workspace", "--no-verify", "--allow-dirty", "--exclude-lockfile"];
    cmd!(shell, "cargo package {flags...} {left_out...} --target-dir {folder}").run()?;
    let mut patches = String::from("[patch.crates-io]\n");
    for package in shell.read_dir(folder.join("package"))? {
        let name = package.file_name().and_then(|it| it.to_str()).unwrap_or_default();
        let Some(name) = name.strip_suffix(&format!("-{VERSION}.crate")) else { continue };
        cmd!(shell, "tar -xzf {package} -C {folder}").quiet().run()?;
        patches += &format!("{name}.path = {:?}\n", unpacked(folder, name));
    }
    // `cargo install --path` looks for its settings there.
    shell.write_file(folder.join(".cargo/config.toml"), &patches)?;
    let command = unpacked(folder, "vramp");
    shell.copy_file("Cargo.lock", &command)?;
    let install = vec![format!("--path={}", command.display()), "--locked".into()];
    Ok(Source { key: format!("version = \"{VERSION}\""), patches, install })
}

fn unpacked(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("{name}-{VERSION}"))
}

/// A repository of the files as they are now, whether or not they are committed.
fn commit(shell: &Shell, folder: &Path) -> Result<Source> {
    shell.create_dir(folder)?;
    cmd!(
        shell,
        "cp -r Cargo.toml Cargo.lock LICENSE-APACHE LICENSE-MIT crates examples xtask {folder}"
    )
    .quiet()
    .run()?;
    let author = ["-c", "user.name=xtask", "-c", "user.email=", "-c", "commit.gpgsign=false"];
    for step in [&["init", "-q"][..], &["add", "."], &["commit", "-qm", "Copy the checkout"]] {
        cmd!(shell, "git -C {folder} {author...} {step...}").quiet().run()?;
    }
    let url = format!("file://{}", folder.display());
    let install = vec![format!("--git={url}"), "--locked".into(), "vramp".into()];
    Ok(Source { key: format!("git = \"{url}\""), patches: String::new(), install })
}

/// One for each library, with its README's example as the program.
fn create_projects(shell: &Shell, root: &Path, source: &Source) -> Result<()> {
    shell.write_file("Cargo.toml", "[workspace]\nresolver = \"3\"\nmembers = [\"uses-*\"]\n")?;
    shell.write_file(".cargo/config.toml", &source.patches)?;
    // Its versions of other crates are kept, so that a new release of one breaks no check here.
    shell.copy_file(root.join("Cargo.lock"), ".")?;
    for library in LIBRARIES {
        let readme = shell.read_file(root.join(format!("crates/{library}/README.md")))?;
        let example = readme.split("```").find_map(|it| it.strip_prefix("rust"));
        let example = example.with_context(|| format!("{library} has no example"))?;
        create_project(shell, source, library, &[library])?;
        shell.write_file(format!("uses-{library}/src/bin/cuda.rs"), example)?;
        shell.write_file(
            format!("uses-{library}/src/bin/sim.rs"),
            example.replace(REAL, SIMULATED),
        )?;
    }
    create_project(shell, source, "all", &LIBRARIES)?;
    let manifest = shell.read_file("uses-all/Cargo.toml")?
        + "cudarc = { version = \"*\", default-features = false }\n";
    shell.write_file("uses-all/Cargo.toml", manifest)?;
    Ok(shell.write_file("uses-all/src/lib.rs", refusals::PROGRAMS)?)
}

fn create_project(shell: &Shell, source: &Source, name: &str, libraries: &[&str]) -> Result<()> {
    let mut manifest =
        format!("[package]\nname = \"uses-{name}\"\nedition = \"2024\"\n[dependencies]\n");
    for library in libraries {
        manifest += &format!("{library} = {{ {}, default-features = false }}\n", source.key);
    }
    Ok(shell.write_file(format!("uses-{name}/Cargo.toml"), manifest)?)
}

/// Copies the example out as a user would, and takes its crates from the packages.
fn run_server(shell: &Shell, root: &Path) -> Result<()> {
    let example = root.join("examples/llm-server");
    cmd!(shell, "cp -r {example} uses-server").run()?;
    let manifest = shell.read_file("uses-server/Cargo.toml")?;
    let without_paths =
        |text: String, name: &&str| text.replace(&format!(", path = \"../../crates/{name}\""), "");
    shell.write_file("uses-server/Cargo.toml", LIBRARIES.iter().fold(manifest, without_paths))?;
    Ok(cargo(shell, "run").args(["-p", "llm-server", "--", "check", "--simulated"]).run()?)
}

fn run_examples(shell: &Shell) -> Result<()> {
    for features in FEATURES {
        for library in LIBRARIES {
            let backend = features[features.len() - 1];
            let features = features.iter().map(|it| format!("--features={library}/{it}"));
            let run = cargo(shell, "run")
                .args(["-p", &format!("uses-{library}"), "--bin", backend])
                .args(features);
            let output = run.ignore_status().output()?;
            let errors = String::from_utf8_lossy(&output.stderr);
            // With no GPU, the example must get as far as saying so.
            let lacks_gpu = backend == "cuda"
                && errors.starts_with("Error: ")
                && ["NoDriver", "NoDevice"].iter().any(|it| errors.contains(it));
            ensure!(output.status.success() || lacks_gpu, "{library} on {backend}: {errors}");
        }
    }
    Ok(())
}
