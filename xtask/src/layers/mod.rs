//! Checks that imports point one way in each crate, in the order that its root file states.

mod imports;
mod paths;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use xshell::Shell;

use imports::{Crate, Import, Read};

const HEADING: &str =
    "// Layers, lowest first. A module imports only from the lines above its own.";

/// Checks the crates with these `names`, or all if there are none.
pub fn run(shell: &Shell, names: &[String]) -> Result<()> {
    let mut folders = shell.read_dir("crates")?;
    folders.push("xtask".into());
    for name in names {
        ensure!(folders.iter().any(|it| it.ends_with(name)), "there is no crate {name}");
    }
    folders.retain(|folder| names.is_empty() || names.iter().any(|name| folder.ends_with(name)));
    let roots = folders.iter().flat_map(|it| ["src/lib.rs", "src/main.rs"].map(|end| it.join(end)));
    let mut count = 0;
    for root in roots.filter(|root| shell.path_exists(root)) {
        let root = root.strip_prefix(shell.current_dir()).unwrap_or(&root);
        let found = faults(root, &|file| shell.read_file(file).ok());
        for fault in found.unwrap_or_else(|error| vec![format!("{}: {error:#}", root.display())]) {
            eprintln!("{fault}");
            count += 1;
        }
    }
    ensure!(count == 0, "the stated layers do not hold, in {count} places");
    Ok(())
}

fn faults(root: &Path, read: Read) -> Result<Vec<String>> {
    let layers = stated_layers(&read(root).context("cannot read it")?)?;
    let Crate { modules, imports, .. } = Crate::read(root, read)?;
    let root = root.display();
    let unlisted = modules.iter().filter(|it| !layers.contains_key(*it));
    let mut faults: Vec<_> = unlisted.map(|it| format!("{root}: {it} is in no layer")).collect();
    let unknown = layers.keys().filter(|it| !modules.contains(*it));
    faults.extend(unknown.map(|it| format!("{root}: {it} is listed, but is no module")));
    for Import { from, to, name, file, line } in imports {
        if let (Some(own), Some(other)) = (layers.get(&from), layers.get(&to))
            && other >= own
        {
            let file = file.display();
            faults.push(format!(
                "{file}:{line}: {from} (layer {own}) imports crate::{name} from {to} (layer {other})"
            ));
        }
    }
    faults.dedup();
    Ok(faults)
}

/// The number of each module's line.
fn stated_layers(root: &str) -> Result<BTreeMap<String, usize>> {
    let mut lines = root.lines();
    ensure!(lines.next() == Some(HEADING), "it must begin with `{HEADING}`");
    let mut layers = BTreeMap::new();
    for (line, number) in lines.take_while(|line| line.starts_with("// ")).zip(1..) {
        let start = format!("// {number}. ");
        let names = line.strip_prefix(&start);
        for name in
            names.with_context(|| format!("`{line}` must begin with `{start}`"))?.split(", ")
        {
            ensure!(layers.insert(name.to_owned(), number).is_none(), "{name} is listed twice");
        }
    }
    Ok(layers)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODULES: &str = "mod low; mod peer; mod high;
        pub use high::{Top, Other as Renamed}; pub use low::Bottom;
        type Plain = u64; struct Wrapper(Top);";

    fn faults_of(root: &str, low: &str, inner: &str) -> Vec<String> {
        let read = |file: &Path| match file.to_str()? {
            "src/lib.rs" => Some(root.to_owned()),
            "src/low/mod.rs" => Some(format!("mod inner; {low}")),
            "src/low/inner.rs" => Some(inner.to_owned()),
            "src/peer.rs" => Some(String::new()),
            "src/high.rs" => Some("use crate::{Bottom, peer};".to_owned()),
            _ => None,
        };
        faults(Path::new("src/lib.rs"), &read).unwrap_or_else(|error| vec![error.to_string()])
    }

    fn with_code(low: &str, inner: &str) -> Vec<String> {
        faults_of(&format!("{HEADING}\n// 1. low, peer\n// 2. high\n\n{MODULES}"), low, inner)
    }

    #[test]
    fn an_import_from_the_same_or_a_later_layer_fails_however_it_is_written() {
        assert_eq!(
            with_code("", "\nuse crate::Top;"),
            ["src/low/inner.rs:2: low (layer 1) imports crate::Top from high (layer 2)"]
        );
        for code in [
            "use crate::peer::Thing;",
            "use crate::{Bottom, high::{self}};",
            "use crate::Renamed;",
            "use crate::Wrapper;",
            "use crate::*;",
            "use super::high;",
            "mod nested { use super::super::Top; }",
            "fn f() { crate::high::g(); }",
            "fn f(_: Vec<crate::Top>) {}",
            "fn f() { assert!(g(crate::high::LIMIT)); }",
            "macro_rules! m { () => { $crate::Top::new() } }",
            "#[cfg(not(test))] use crate::Top;",
            "#[cfg(any(test, unix))] use crate::Top;",
        ] {
            assert_eq!(with_code(code, "").len(), 1, "{code}");
        }
        assert_eq!(with_code("", "use super::super::high;").len(), 1);
    }

    #[test]
    fn tests_doc_links_and_paths_within_a_module_do_not_count() {
        let low = "/// See [`crate::Top`].
            pub(crate) fn f(_: crate::Plain, _: crate::Bottom) {}
            #[cfg(all(test, unix))] mod tests { use crate::Top; }
            #[cfg(test)] mod in_a_file;";
        assert_eq!(with_code(low, "use super::high; use crate::low::f;"), [""; 0]);
    }

    #[test]
    fn a_name_from_a_glob_of_the_root_belongs_to_that_module() {
        let root = format!("{HEADING}\n// 1. low, peer\n// 2. high\n{MODULES} pub use high::*;");
        assert_eq!(faults_of(&root, "use crate::{Globbed, Plain};", "").len(), 1);
    }

    #[test]
    fn the_list_must_name_every_module_once() {
        for (list, fault) in [
            ("// 1. low\n// 2. high", "peer is in no layer"),
            ("// 1. low, peer\n// 2. high, gone", "gone is listed, but is no module"),
            ("// 1. low, peer\n// 2. high, low", "low is listed twice"),
            ("// 1. low, peer\n// 3. high", "must begin with `// 2. `"),
        ] {
            let found = faults_of(&format!("{HEADING}\n{list}\n{MODULES}"), "", "");
            assert!(found.len() == 1 && found[0].ends_with(fault), "{found:?}");
        }
        assert!(faults_of(MODULES, "", "")[0].contains("must begin with `// Layers"));
    }
}
